"""The Python client. It runs on any system, and imports nothing of the server."""
