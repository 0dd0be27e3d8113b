"""Gives each sandbox its own random numbers, unless a cell has chosen a seed."""

import functools
import random
import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_unseeded: dict[str, Callable[[], None]] = {}


def watch() -> None:
    _watch(random, "setstate")
    sys.meta_path.insert(0, _NumpyWatcher())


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


class _NumpyWatcher(MetaPathFinder):
    """numpy is not imported ahead, so that a cell can still install another version of it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "numpy.random" else None
        if spec:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_watch(module: ModuleType) -> None:
                execute(module)
                _watch(module, "set_state")

            loader.exec_module = execute_and_watch
        return spec
