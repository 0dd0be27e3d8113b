"""The branches of the error tree that a dialect may answer differently from their parents."""

from keiki.core.states import State
from keiki.errors import ConflictError, ForbiddenError, KeikiError, NotFoundError


class SandboxNotFoundError(NotFoundError):
    """`cause` says why it ended, if it once existed and the caller may know."""

    def __init__(self, sandbox_id: str, cause: str | None = None) -> None:
        ending = f": {cause}" if cause else ""
        super().__init__(f"Sandbox {sandbox_id!r} was not found{ending}")
        self.sandbox_id = sandbox_id
        self.cause = cause


class SnapshotNotFoundError(NotFoundError):
    pass


class TemplateNotFoundError(NotFoundError):
    """A create named no template or snapshot that the team has."""


class StateError(ConflictError):
    def __init__(self, sandbox_id: str, action: str, state: State) -> None:
        super().__init__(f"Sandbox '{sandbox_id}' cannot be {action} while in '{state}' state")
        self.state = state


class TeamLimitError(ForbiddenError):
    """The team already uses all the sandboxes or memory that it may."""


class RateLimitedError(KeikiError):
    """Carries what a 429's headers need. Times are whole seconds from now."""

    def __init__(self, *, limit: int, retry_after: int, reset: int) -> None:
        super().__init__("Rate limit exceeded")
        self.limit = limit
        self.remaining = 0
        self.retry_after = retry_after
        self.reset = reset
