"""The one error tree. Each API dialect maps it to its own wire shape in one place."""


class KeikiError(Exception):
    """A failure whose message names its cause. `hint`, when known, names the fix."""

    def __init__(self, message: str, *, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class InvalidError(KeikiError):
    """The request is malformed or past a stated limit."""


class UnauthenticatedError(KeikiError):
    """No valid key or token was given."""


class ForbiddenError(KeikiError):
    """The caller is known and may not do this."""


class NotFoundError(KeikiError):
    """The thing does not exist, or belongs to another team."""


class ConflictError(KeikiError):
    """The thing's current state does not permit the operation."""


class CapacityError(KeikiError):
    """The host or the server's limits have no room. Nothing was changed."""


class HostError(KeikiError):
    """The host lacks a privilege, a kernel feature or a program."""


class EngineError(KeikiError):
    """A boot, a dump or a restore failed."""
