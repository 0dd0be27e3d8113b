"""Shared ownership of a checkpoint."""

from typing import Self

from keiki.engine.interface import Checkpoint


class Held:
    """Snapshots, paused sandboxes and starts in progress each hold a share.

    The last `drop` releases the checkpoint. `with` drops a share at its end.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._shares = 1

    def share(self) -> Self:
        self._shares += 1
        return self

    def drop(self) -> None:
        self._shares -= 1
        if not self._shares:
            self.checkpoint.release()

    def __enter__(self) -> Checkpoint:
        return self.checkpoint

    def __exit__(self, *_: object) -> None:
        self.drop()
