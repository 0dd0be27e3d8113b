"""Gives each sandbox its own random numbers, unless a cell has chosen a seed."""

import functools
import random
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .imports import after_import

_unseeded: dict[str, Callable[[], None]] = {}


def watch() -> None:
    _watch(random, "setstate")
    after_import("numpy.random", lambda module: _watch(module, "set_state"))


def refresh() -> None:
    for reseed in _unseeded.values():
        reseed()


def _watch(module: ModuleType, restorer: str) -> None:
    reseed = _unseeded[module.__name__] = module.seed

    def noting(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def noted(*arguments: Any, **options: Any) -> Any:
            if next(iter((*arguments, *options.values())), None) is None:
                _unseeded[module.__name__] = reseed
            else:
                _unseeded.pop(module.__name__, None)
            return function(*arguments, **options)

        noted.__module__, noted.__qualname__ = module.__name__, function.__name__  # For pickle.
        return noted

    for name in ("seed", restorer):
        setattr(module, name, noting(getattr(module, name)))
