"""The agent that is PID 1 of every sandbox. Standard library only."""
