"""Long text cut to its start and its end, which is where the causes and the verdicts are."""


class Excerpt:
    def __init__(self, limit: int) -> None:
        self._head_room = limit // 3
        self._tail_room = limit - self._head_room
        self._head = self._tail = ""
        self._length = 0

    def add(self, text: str) -> None:
        self._length += len(text)
        room = self._head_room - len(self._head)
        self._head += text[:room]
        self._tail = (self._tail + text[room:])[-self._tail_room :]

    def __str__(self) -> str:
        missing = self._length - len(self._head) - len(self._tail)
        gap = f"\n[{missing} characters left out]\n" if missing else ""
        return self._head + gap + self._tail


def excerpt(text: str, limit: int) -> str:
    cut = Excerpt(limit)
    cut.add(text)
    return str(cut)
