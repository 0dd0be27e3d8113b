"""What a call to the agent can raise. Every message names the cause."""

from keiki.errors import CapacityError, ConflictError, InvalidError, KeikiError, NotFoundError


class AgentError(KeikiError):
    """The agent is gone or broke the protocol."""


class AgentTimeoutError(AgentError):
    """The agent did not answer in time."""


class OverrunError(KeikiError):
    """A stream's reader fell so far behind that what it had not read was dropped."""


class UnknownUserError(InvalidError):
    """The sandbox has no such user or group."""


class StartError(InvalidError):
    """A command could not start: no such program, no such working folder, no permission."""


class ProcessNotFoundError(NotFoundError):
    """No process has that PID or tag."""


class InputClosedError(ConflictError):
    """The process has no stdin or terminal that is open."""


class PathNotFoundError(NotFoundError):
    """The path does not exist."""


class PathExistsError(ConflictError):
    """The folder to be made is already there."""


class PathError(InvalidError):
    """The path is of the wrong kind, or the guest's kernel refused the operation."""


class DiskFullError(CapacityError):
    """The sandbox's disk has no room."""


class GuestLimitError(CapacityError):
    """The sandbox is out of processes, memory, descriptors or watches."""


class WatcherNotFoundError(NotFoundError):
    """No watcher has that ID."""


class NoServiceError(ConflictError):
    """The sandbox has no service spec yet."""
