"""Adjusts a library when a cell imports it. None is imported ahead, so that pip can replace it."""

import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


def after_import(name: str, adjust: Callable[[Any], None]) -> None:
    class Finder(MetaPathFinder):
        def find_spec(self, wanted: str, path: Any, target: Any = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if wanted == name else None
            if spec:
                loader: Any = spec.loader
                execute = loader.exec_module

                def execute_and_adjust(module: Any) -> None:
                    execute(module)
                    adjust(module)

                loader.exec_module = execute_and_adjust
            return spec

    sys.meta_path.insert(0, Finder())
