"""The HTTP listeners: HTTP in, core calls out."""
