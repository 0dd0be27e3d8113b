"""Pages by position, not by count, so that changes between pages skip and repeat nothing."""

import base64
from collections.abc import Callable, Iterable
from typing import TypeVar

from keiki.core.records import Page
from keiki.errors import InvalidError

T = TypeVar("T")
Position = tuple[float, str]


def page_of(
    items: Iterable[T],
    position: Callable[[T], Position],
    *,
    newest_first: bool,
    limit: int | None,
    token: str | None,
) -> Page[T]:
    if limit is not None and limit < 1:
        raise InvalidError(f"limit must be at least 1, not {limit}")
    if token:
        last = _decode(token)
        items = (i for i in items if (position(i) < last if newest_first else position(i) > last))
    ordered = sorted(items, key=position, reverse=newest_first)
    if limit is None or len(ordered) <= limit:
        return Page(ordered, None)
    time, item_id = position(ordered[limit - 1])
    return Page(ordered[:limit], base64.urlsafe_b64encode(f"{time!r} {item_id}".encode()).decode())


def _decode(token: str) -> Position:
    try:
        time, item_id = base64.urlsafe_b64decode(token).decode().split(" ")
        return float(time), item_id
    except ValueError:
        raise InvalidError("The paging token is not one that this server gave") from None
