"""What every kernel here shares."""

from typing import Any

from ipykernel.kernelapp import IPKernelApp
from traitlets.config import Config


def cell_variables(kernel: Any) -> dict[str, str]:
    """Those that the running cell has for itself only."""
    return dict(kernel.get_parent().get("metadata", {}).get("env", {}))


class KernelApplication(IPKernelApp):
    def init_iopub(self, context: Any) -> None:
        context.sndhwm = 0  # Otherwise a burst of output would be dropped.
        super().init_iopub(context)


def launch(kernel_class: type) -> None:
    config = Config()
    # Two copies of a sandbox have no use for a shared past, and it costs a write for each cell.
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    config.PlainTextFormatter.max_seq_length = 0
    KernelApplication.launch_instance(kernel_class=kernel_class, config=config)
