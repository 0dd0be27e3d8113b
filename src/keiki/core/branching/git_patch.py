"""Writes one file's change as `git diff --binary --full-index` does."""

import base64
import hashlib
import io
import re
import stat
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from keiki.core.branching.line_matching import Edit, edits
from keiki.engine.trees import Version

_CONTEXT = 3
_MAX_TEXT_LINES = 500_000
"""A longer file goes as a binary one, which costs no object for each line."""
_LINK = 0o120000
_BYTES_PER_LINE, _DIGITS_PER_LINE = 52, 65
_LENGTHS = b"?ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_LINES_PER_PIECE = 1024
_NEEDS_ESCAPE = re.compile(rb'["\\]|[^ -~]')
# With the spellings that Windows would take for it.
_GIT_FOLDER = re.compile(r"(?:^|\\)(?:\.git|git~1)[. ]*(?:[:\\]|\Z)", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class _Blob:
    mode: int
    content: bytes

    @property
    def id(self) -> bytes:
        header = b"blob %d\0" % len(self.content)
        digest = hashlib.sha1(header + self.content, usedforsecurity=False)
        return digest.hexdigest().encode() if self.mode else b"0" * 40

    @property
    def is_text(self) -> bool:
        return b"\0" not in self.content and self.content.count(b"\n") <= _MAX_TEXT_LINES


_ABSENT = _Blob(0, b"")


def is_refused(name: str) -> bool:
    """Whether git would reject a whole patch that has this name in a path."""
    return _GIT_FOLDER.search(name) is not None


def of_file(name: bytes, old: Version | None, new: Version | None) -> bytes:
    """Empty if git keeps no record of what changed, such as an owner or an empty folder."""
    before, after = _blob(old), _blob(new)
    if before.mode and after.mode and (before.mode == _LINK) != (after.mode == _LINK):
        return b"".join((*_entry(name, before, _ABSENT), *_entry(name, _ABSENT, after)))
    return b"" if before == after else b"".join(_entry(name, before, after))


def _blob(version: Version | None) -> _Blob:
    if version is None or stat.S_ISDIR(version.mode):
        return _ABSENT
    if stat.S_ISLNK(version.mode):
        return _Blob(_LINK, version.read())
    return _Blob(0o100755 if version.mode & stat.S_IXUSR else 0o100644, version.read())


def _entry(name: bytes, old: _Blob, new: _Blob) -> Iterator[bytes]:
    a, b = _quoted(b"a/" + name), _quoted(b"b/" + name)
    yield b"diff --git %b %b\n" % (a, b)
    if not old.mode:
        yield b"new file mode %o\n" % new.mode
    elif not new.mode:
        yield b"deleted file mode %o\n" % old.mode
    elif old.mode != new.mode:
        yield b"old mode %o\nnew mode %o\n" % (old.mode, new.mode)
    if (old_id := old.id) != (new_id := new.id):
        mode = b" %o" % old.mode if old.mode == new.mode else b""
        yield b"index %b..%b%b\n" % (old_id, new_id, mode)
    if old.content == new.content:
        return
    if old.is_text and new.is_text:
        yield b"--- %b\n+++ %b\n" % (
            a if old.mode else b"/dev/null",
            b if new.mode else b"/dev/null",
        )
        yield from _hunks(io.BytesIO(old.content).readlines(), io.BytesIO(new.content).readlines())
    else:
        yield b"GIT binary patch\n"
        yield from _literal(new.content)
        yield from _literal(old.content)


def _quoted(name: bytes) -> bytes:
    escaped = _NEEDS_ESCAPE.sub(lambda match: b"\\%03o" % match[0][0], name)
    return b'"%b"' % escaped if escaped != name or b" " in name else name


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    groups: list[list[Edit]] = []
    for edit in edits(old, new):
        if not groups or edit.old_start - groups[-1][-1].old_end > 2 * _CONTEXT:
            groups.append([])
        groups[-1].append(edit)
    for group in groups:
        first, last = group[0], group[-1]
        lead, trail = min(_CONTEXT, first.old_start), min(_CONTEXT, len(old) - last.old_end)
        position = first.old_start - lead
        yield b"@@ -%b +%b @@\n" % (
            _range(position, last.old_end + trail),
            _range(first.new_start - lead, last.new_end + trail),
        )
        for edit in group:
            yield _marked(b" ", old[position : edit.old_start])
            yield _marked(b"-", old[edit.old_start : edit.old_end])
            yield _marked(b"+", new[edit.new_start : edit.new_end])
            position = edit.old_end
        yield _marked(b" ", old[position : position + trail])


def _range(start: int, end: int) -> bytes:
    return b"%d,%d" % (start + (end > start), end - start)


def _marked(mark: bytes, lines: list[bytes]) -> bytes:
    if not lines:
        return b""
    ending = b"" if lines[-1].endswith(b"\n") else b"\n\\ No newline at end of file\n"
    return mark + mark.join(lines) + ending


def _literal(content: bytes) -> Iterator[bytes]:
    yield b"literal %d\n" % len(content)
    packed, step = zlib.compress(content, 1), _BYTES_PER_LINE * _LINES_PER_PIECE
    for start in range(0, len(packed), step):
        piece = packed[start : start + step]
        digits = base64.b85encode(piece, pad=True)
        yield b"".join(
            b"%c%b\n"
            % (
                _LENGTHS[min(len(piece) - line * _BYTES_PER_LINE, _BYTES_PER_LINE)],
                digits[offset : offset + _DIGITS_PER_LINE],
            )
            for line, offset in enumerate(range(0, len(digits), _DIGITS_PER_LINE))
        )
    yield b"\n"
