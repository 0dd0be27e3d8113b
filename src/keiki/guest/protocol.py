"""The wire protocol between the daemon and the agent."""

VERSION = 1
ADDRESS = b"\0keiki-agent"
