"""Runs in the code interpreter's sandboxes, on their Python. The daemon never imports it."""
