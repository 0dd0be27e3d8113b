"""Registers the kernels, and does once what every first plot would do."""

import json
import os
import sys
from pathlib import Path

_KERNELS = {
    "python": "keiki_notebook.python_kernel",
    "bash": "keiki_notebook.bash_kernel",
    "javascript": "keiki_notebook.javascript_kernel",
}


def main() -> None:
    for language, module in _KERNELS.items():
        folder = Path("/usr/local/share/jupyter/kernels", f"keiki-{language}")
        folder.mkdir(parents=True, exist_ok=True)
        # -P, or a file in the working folder could stand in for a module that the kernel needs.
        argv = [sys.executable, "-P", "-m", module, "-f", "{connection_file}"]
        spec = {"argv": argv, "display_name": language, "language": language}
        (folder / "kernel.json").write_text(json.dumps(spec))
    os.execv(sys.executable, [sys.executable, "-c", "import matplotlib.font_manager"])


if __name__ == "__main__":
    main()
