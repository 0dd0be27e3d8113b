"""A command's output, numbered by offset, between its pipes and any number of readers."""

from __future__ import annotations

from keiki.guest.protocol import MAX_RECORDS, RECORD, Refusal

WINDOW = 512 << 10
"""How far the command may run ahead of its fastest reader. Its pipe holds the next reply."""
LAG = 8 << 20
"""How far any other reader may fall behind."""
KEPT = 3 << 20
"""The most that is kept while nobody reads. It has room for all that a reader can hold back."""


class _Block:
    """What one reply carries: small records packed together, or one large one, never copied."""

    __slots__ = "count", "end", "large", "packed", "start"

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.count = 0
        self.packed = bytearray()
        self.large = b""


class OutputBuffer:
    """Offsets count the records' headers too, so that tiny writes cannot outgrow the bounds."""

    def __init__(self, window: int = WINDOW, lag: int = LAG, kept: int = KEPT) -> None:
        self._window, self._lag, self._kept = window, lag, kept
        self._blocks: list[_Block] = []
        self._start = 0
        self.end = 0
        self._delivered = 0
        self.cursors: dict[object, int] = {}
        """For each reader that keeps up, the offset up to which it has confirmed."""

    def __len__(self) -> int:
        return self.end - self._start

    @property
    def has_room(self) -> bool:
        return not self.cursors or self.end - max(self.cursors.values()) < self._window

    def append(self, channel: int, data: bytes) -> None:
        size, full = RECORD.size + len(data), self._window // 2
        block = self._blocks[-1] if self._blocks else None
        if not block or block.count == MAX_RECORDS or block.end - block.start + size > full:
            self._blocks.append(block := _Block(self.end))
        block.packed += RECORD.pack(channel, len(data))
        if size > full:
            block.large = data
        else:
            block.packed += data
        block.count += 1
        block.end = self.end = self.end + size
        if not self.cursors or len(self) > self._lag:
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

    def read(self, reader: object) -> tuple[bytes, ...]:
        """Whole records from the reader's cursor, in parts. Reading again gives them again."""
        if reader not in self.cursors:
            raise Refusal(
                "overrun", f"This stream fell over {self._lag >> 20} MiB behind the command"
            )
        cursor = self.cursors[reader]
        for block in self._blocks:
            if cursor < block.end:
                return bytes(memoryview(block.packed)[cursor - block.start :]), block.large
        return ()

    def _trim(self) -> None:
        cursors, blocks = self.cursors, self._blocks
        if cursors:
            oldest = min(self.end - self._lag, max(cursors.values()))
            for reader in [reader for reader, cursor in cursors.items() if cursor < oldest]:
                del cursors[reader]
        needed = min(cursors.values(), default=self._delivered)
        while blocks and (blocks[0].end <= needed or (not cursors and len(self) > self._kept)):
            self._start = blocks.pop(0).end
