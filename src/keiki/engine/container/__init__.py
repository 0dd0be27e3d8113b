"""The engine that runs machines as Linux containers, and checkpoints them with CRIU."""
