"""Forks a warm Python process into 100 copies, using E2B's SDK and API. `scripts/demo` runs it."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
from e2b import Sandbox
from rich.console import Console
from rich.table import Table

COPIES = 100
KEIKI = (sys.executable, "-m", "keiki")

# Everything that it reports lives only in its memory. A request adds a number to its heap.
PROGRAM = """
import os, random, socket, sys, zlib

heap = bytearray(random.randbytes(1 << 20)) * int(sys.argv[1])
secret, requests = os.urandom(4).hex(), 0
server = socket.create_server(("127.0.0.1", 7000))
print("ready", flush=True)
while True:
    with server.accept()[0] as client:
        heap[0] = (heap[0] + int(client.recv(16))) % 256
        requests += 1
        checksum = zlib.crc32(memoryview(heap)[: 16 << 20])
        client.sendall(f"{os.getpid()} {secret} {requests} {checksum:08x}".encode())
"""

console = Console(highlight=False)


def step(text):
    console.print(f"\n[bold]==> {text}")


def available_mib():
    return int(re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[1]) // 1024


def ask(sandbox, number):
    command = f"exec 3<>/dev/tcp/127.0.0.1/7000; echo {number} >&3; cat <&3"
    return tuple(sandbox.commands.run(command).stdout.split())


@contextmanager
def temporary_server():
    with tempfile.TemporaryDirectory(prefix="keiki-demo-", dir="/var/tmp") as folder:
        flags = ("--data-dir", folder, "--port=0", "--crucible-port=0", "--log-level=warning")
        # In a session of its own, it sees Ctrl-C only as the orderly stop below.
        server = subprocess.Popen(
            [*KEIKI, "serve", "--on-stop=kill", *flags], start_new_session=True
        )
        try:
            env = [*KEIKI, "env", "--data-dir", folder]
            while (done := subprocess.run(env, capture_output=True, text=True)).returncode:
                if server.poll() is not None:
                    sys.exit("The server did not start. Try: sudo .venv/bin/keiki doctor")
                time.sleep(0.3)
            exports = (word for word in shlex.split(done.stdout) if word != "export")
            os.environ.update(word.split("=", 1) for word in exports)
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = "127.0.0.1"
            yield
        finally:
            step("Cleaning up")
            server.terminate()
            server.wait()


def fork(source):
    """The SDK's own `fork` stops at 20 copies, so this calls the endpoint behind it."""
    reply = httpx.post(
        f"{os.environ['E2B_API_URL']}/sandboxes/{source.sandbox_id}/fork",
        headers={"X-API-Key": os.environ["E2B_API_KEY"]},
        json={"count": COPIES, "timeout": 300},
        timeout=300,
    )
    if reply.is_error:
        sys.exit(f"The fork failed: {reply.text}")
    if errors := [entry["error"] for entry in reply.json() if "error" in entry]:
        sys.exit(f"{len(errors)} copies failed: {errors[0]['message']}")
    return [entry["sandbox"]["sandboxID"] for entry in reply.json()]


def show(source, source_answer, copies, answers):
    table = Table("", "sandbox", "pid", "secret", "requests", "heap checksum", box=None)
    table.add_row("source", source.sandbox_id, *source_answer)
    for index in (0, 1, 2, COPIES - 1):
        table.add_row(f"copy {index + 1}", copies[index].sandbox_id, *answers[index])
    console.print(table)


def demonstrate(pool):
    heap_mib = 1024 if available_mib() > 5000 else 256
    step(f"Warming a Python process with a {heap_mib:,} MiB heap")
    source = Sandbox.create(timeout=300)
    source.files.write("program.py", PROGRAM)
    next(iter(source.commands.run(f"python3 program.py {heap_mib}", background=True, timeout=0)))
    for _ in range(3):
        ask(source, 0)

    step(f"Forking it {COPIES} times")
    memory_before, started = available_mib(), time.monotonic()
    ids = fork(source)
    seconds = time.monotonic() - started
    console.print(f"{COPIES} sandboxes were ready in {seconds:.2f} s.")

    step("Every copy continues from the source's state")
    copies = list(pool.map(Sandbox.connect, ids))
    expected, answers = ask(source, 0), list(pool.map(ask, copies, [0] * COPIES))
    show(source, expected, copies, answers)
    same = answers.count(expected)
    console.print(f"{same} of {COPIES} copies gave the source's answer.")

    step("Each writes its own number into the heap, and they diverge")
    answers = list(pool.map(ask, copies, range(1, COPIES + 1)))
    after = ask(source, 0)
    show(source, after, copies, answers)
    different = len({answer[-1] for answer in answers} - {expected[-1]})
    console.print(f"{different} of {COPIES} heaps are now unlike any other.")
    used = memory_before - available_mib()
    if not (same == different == COPIES and after[-1] == expected[-1]):
        sys.exit("The copies did not behave as copies should.")

    step("What it cost")
    console.print(f"Time:   {seconds:.2f} s for the fork, {seconds / COPIES * 1000:.0f} ms a copy")
    console.print(f"Memory: {used:,} MiB of the host's, for the snapshot and all {COPIES} copies")
    console.print(f"        (unshared, their heaps alone would take {heap_mib * COPIES:,} MiB)")


def main():
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    step("Starting a server")
    with temporary_server(), ThreadPoolExecutor(8) as pool:
        demonstrate(pool)
    console.print(
        "\nTo keep a server running, and point E2B's SDKs at it from another shell:\n\n"
        "    sudo .venv/bin/keiki serve\n"
        '    eval "$(sudo .venv/bin/keiki env)"\n'
    )


if __name__ == "__main__":
    main()
