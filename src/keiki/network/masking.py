"""Hides secret values in what a guest is sent, since servers do echo the keys that they get."""

from collections.abc import Iterable

MIN_BYTES = 8
"""A shorter value would turn up in other data by chance."""


class Mask:
    """Asterisks replace each value byte for byte, so lengths stay true. No value has a newline."""

    def __init__(self, values: Iterable[bytes]) -> None:
        self._values = sorted({v for v in values if len(v) >= MIN_BYTES}, key=len, reverse=True)
        self._tail = b""

    def whole(self, data: bytes) -> bytes:
        for value in self._values:
            data = data.replace(value, b"*" * len(value))
        return data

    def feed(self, data: bytes) -> bytes:
        """The part of a stream that no value can reach into any more.

        How much waits must not depend on whether it looks like a value's start. A guest that has
        its guesses echoed would learn the value from the delays, a byte at a time.
        """
        if not self._values:
            return data
        data = self.whole(self._tail + data)
        cut = max(len(data) - len(self._values[0]) + 1, data.rfind(b"\n") + 1)
        self._tail = data[cut:]
        return data[:cut]

    def end(self) -> bytes:
        tail, self._tail = self._tail, b""
        return tail
