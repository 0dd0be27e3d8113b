"""A sandbox's life as a table. Captures for forks and snapshots leave the state as it is."""

from enum import StrEnum


class State(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    PAUSING = "pausing"
    PAUSED = "paused"
    RESUMING = "resuming"
    KILLING = "killing"
    ENDED = "ended"

    @property
    def listed_as(self) -> "State":
        """RUNNING or PAUSED, for dialects that know no others."""
        return State.PAUSED if self in (State.PAUSED, State.RESUMING) else State.RUNNING


class Event(StrEnum):
    PAUSE = "pause"
    RESUME = "resume"
    KILL = "kill"
    DONE = "done"
    FAILED = "failed"


TRANSITIONS: dict[tuple[State, Event], State] = {
    (State.STARTING, Event.DONE): State.RUNNING,
    (State.STARTING, Event.KILL): State.KILLING,
    (State.RUNNING, Event.PAUSE): State.PAUSING,
    (State.RUNNING, Event.KILL): State.KILLING,
    (State.PAUSING, Event.DONE): State.PAUSED,
    (State.PAUSING, Event.FAILED): State.RUNNING,
    (State.PAUSING, Event.KILL): State.KILLING,
    (State.PAUSED, Event.RESUME): State.RESUMING,
    (State.PAUSED, Event.KILL): State.KILLING,
    (State.RESUMING, Event.DONE): State.RUNNING,
    (State.RESUMING, Event.FAILED): State.PAUSED,
    (State.RESUMING, Event.KILL): State.KILLING,
    (State.KILLING, Event.DONE): State.ENDED,
}
