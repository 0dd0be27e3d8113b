"""Runs, captures and restores machines. `interface` is all that the core sees."""
