"""A command's output, numbered by offset, between its pipes and any number of readers."""

from __future__ import annotations

from keiki.guest.protocol import CHUNK, MAX_RECORDS, RECORD, Refusal

WINDOW = 2 * CHUNK
"""How far the command may run ahead of its fastest reader: one reply on its way, and the next."""
LAG = 8 << 20
"""How far any other reader may fall behind."""
KEPT = 2 << 20
"""How much is kept while nobody reads."""


class OutputBuffer:
    """Offsets count the records' headers too, so that tiny writes cannot outgrow the bounds."""

    def __init__(self, window: int = WINDOW, lag: int = LAG, kept: int = KEPT) -> None:
        self._window, self._lag, self._kept = window, lag, kept
        self._records = bytearray()
        self._start = 0
        self._delivered = 0
        self.cursors: dict[object, int] = {}
        """For each reader that keeps up, the offset up to which it has confirmed."""

    def __len__(self) -> int:
        return len(self._records)

    @property
    def end(self) -> int:
        return self._start + len(self._records)

    @property
    def has_room(self) -> bool:
        return not self.cursors or self.end - max(self.cursors.values()) < self._window

    def append(self, channel: int, data: bytes) -> None:
        self._records += RECORD.pack(channel, len(data))
        self._records += data
        if not self.cursors or len(self._records) > self._lag:
            self._trim()

    def join(self, reader: object) -> int:
        """Start a reader at the first byte that no reader has confirmed."""
        self.cursors[reader] = offset = max(self._delivered, self._start)
        return offset

    def leave(self, reader: object) -> None:
        self.cursors.pop(reader, None)
        self._trim()

    def confirm(self, reader: object, offset: int) -> None:
        if reader in self.cursors:
            self.cursors[reader] = offset
            self._delivered = max(self._delivered, offset)
            self._trim()

    def read(self, reader: object) -> bytes:
        """Whole records from the reader's cursor. Reading again gives them again."""
        if reader not in self.cursors:
            raise Refusal(
                "overrun", f"This stream fell over {self._lag >> 20} MiB behind the command"
            )
        first = position = self.cursors[reader] - self._start
        stop = min(len(self._records), first + self._window // 2)
        for _ in range(MAX_RECORDS):
            if position >= stop:
                break
            position = self._after(position)
        with memoryview(self._records) as records:
            return bytes(records[first:position])

    def _after(self, position: int) -> int:
        size: int = RECORD.unpack_from(self._records, position)[1]
        return position + RECORD.size + size

    def _trim(self) -> None:
        cursors = self.cursors
        if cursors:
            oldest = min(self.end - self._lag, max(cursors.values()))
            for reader in [reader for reader, cursor in cursors.items() if cursor < oldest]:
                del cursors[reader]
            size = min(cursors.values()) - self._start
        else:
            size = max(self._delivered - self._start, 0)
            while len(self._records) - size > self._kept:
                size = self._after(size)
        del self._records[:size]
        self._start += size
