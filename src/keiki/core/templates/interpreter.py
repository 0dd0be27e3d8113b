"""The recipe of the template that E2B's code interpreter SDKs ask for."""

import asyncio
import threading
from concurrent.futures import Future
from pathlib import Path

from keiki.core.records import BASE, DEFAULT_TAG
from keiki.core.templates.build_log import BuildLog
from keiki.core.templates.builder import FindUpload
from keiki.core.templates.records import Recipe, Step
from keiki.images import Cache, interpreter

NAME = "code-interpreter-v1"


def is_named_by(reference: str) -> bool:
    return reference.strip().lower().removesuffix(f":{DEFAULT_TAG}") == NAME


def recipe(log: BuildLog) -> tuple[Recipe, FindUpload]:
    archives = interpreter.archives()
    copies = (Step("COPY", (".", interpreter.SITE, "root", ""), digest) for digest in archives)
    loop = asyncio.get_running_loop()

    def report(step: str) -> None:
        loop.call_soon_threadsafe(log.say, step)

    async def find_upload(digest: str) -> Path:
        found: Future[Path] = Future()
        found.set_running_or_notify_cancel()

        def fetch() -> None:
            try:
                found.set_result(archives[digest](Cache(progress=report)))
            except Exception as error:
                found.set_exception(error)

        # A daemon thread, so that a server told to stop does not wait for a download.
        threading.Thread(target=fetch, daemon=True).start()
        return await asyncio.wrap_future(found)

    return Recipe(
        from_template=BASE,
        steps=(*copies, Step("RUN", (interpreter.INSTALL, "root"))),
        start_command=interpreter.START,
        ready_command=interpreter.READY,
    ), find_upload
