"""IPython's kernel, aware of the sandbox around it."""

import os
import sys
from typing import Any

from ipykernel.ipkernel import IPythonKernel

from . import formats, seeds
from .launch import cell_variables, launch
from .sandbox import Variables


class PythonKernel(IPythonKernel):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._variables = Variables()
        self._hidden: dict[str, str | None] = {}
        # Cells import from the working folder, which ranks just after the standard library.
        sys.path.insert(next(n for n, path in enumerate(sys.path) if "-packages" in path), "")
        # IPython's own let the cell run on, and end the kernel during a later one.
        self.shell.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)
        formats.register(self.shell)
        seeds.watch()
        self.shell.events.register("pre_run_cell", self._before)
        self.shell.events.register("post_run_cell", self._after)
        # The first cell would import these, in every sandbox.
        self.shell.display_formatter.format(0)

    def _before(self, _: object) -> None:
        self._after(None)  # In case an interrupt cut the last one short.
        changes = self._variables.changes()
        os.environ.update(changes)
        if "E2B_SANDBOX_ID" in changes:
            seeds.refresh()
        own = cell_variables(self)
        self._hidden = {name: os.environ.get(name) for name in own}
        os.environ.update(own)

    def _after(self, _: object) -> None:
        for name, value in self._hidden.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._hidden = {}


if __name__ == "__main__":
    launch(PythonKernel)
