"""A kernel around one Node process, which evaluates as a browser's console does."""

import json
import os
import signal
import subprocess
from pathlib import Path
from typing import Any

from ipykernel.kernelbase import Kernel

from .launch import cell_variables, launch
from .sandbox import Variables

_DRIVER = Path(__file__).with_name("driver.js").read_text()


class JavaScriptKernel(Kernel):
    implementation = "keiki"
    implementation_version = "1"
    banner = ""
    language_info = {"name": "javascript"}  # noqa: RUF012

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._variables = Variables()
        (requests, sending), (receiving, replies), (interrupts, self._interrupting) = (
            os.pipe() for _ in range(3)
        )
        theirs = (requests, replies, interrupts)
        subprocess.Popen(["node", "-e", f"{{{_DRIVER}}}", *map(str, theirs)], pass_fds=theirs)
        for descriptor in theirs:
            os.close(descriptor)
        self._requests, self._replies = open(sending, "w"), open(receiving)  # noqa: SIM115

    def do_execute(self, code: str, silent: bool, *arguments: Any, **options: Any) -> Any:
        signal.signal(signal.SIGINT, lambda *_: os.write(self._interrupting, b"."))
        request = {"code": code, "changes": self._variables.changes(), "env": cell_variables(self)}
        print(json.dumps(request), file=self._requests, flush=True)
        while "stream" in (reply := json.loads(self._replies.readline() or _die())):
            self._publish("stream", name=reply["stream"], text=reply["text"])
        if "error" in reply:
            name, value, stack = reply["error"]
            self._publish("error", ename=name, evalue=value, traceback=[stack])
        elif "result" in reply:
            data = {"text/plain": reply["result"]}
            self._publish(
                "execute_result", data=data, metadata={}, execution_count=self.execution_count
            )
        return {"status": "ok", "execution_count": self.execution_count}

    def _publish(self, kind: str, **content: object) -> None:
        self.send_response(self.iopub_socket, kind, content)


def _die() -> str:
    os._exit(1)


if __name__ == "__main__":
    launch(JavaScriptKernel)
