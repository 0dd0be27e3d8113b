"""bash_kernel, with the sandbox's and the cell's variables."""

import shlex
from typing import Any

from bash_kernel.kernel import BashKernel

from .launch import cell_variables, launch
from .sandbox import Variables


class Kernel(BashKernel):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._variables = Variables()

    def do_execute(self, code: str, silent: bool, *arguments: Any, **options: Any) -> Any:
        own = {name: value for name, value in cell_variables(self).items() if name.isidentifier()}
        saving = [f"_keiki_undo+=\"unset {n}; $(declare -p {n} 2>/dev/null)\"$'\\n'" for n in own]
        self._quietly([*_exports(self._variables.changes()), *saving, *_exports(own)])
        try:
            return super().do_execute(code, silent)
        finally:
            self._quietly(['eval "$_keiki_undo"; unset _keiki_undo'] if own else [])

    def _quietly(self, lines: list[str]) -> None:
        if lines:
            super().do_execute("\n".join(lines), True)


def _exports(variables: dict[str, str]) -> list[str]:
    return [f"export {shlex.quote(f'{name}={value}')}" for name, value in variables.items()]


if __name__ == "__main__":
    launch(Kernel)
