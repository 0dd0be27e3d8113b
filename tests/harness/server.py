"""A real `keiki serve` process."""

import functools
import signal
import subprocess
import sys

import httpx

from keiki.cli.address import find_server
from keiki.engine.container.pool import make_image
from keiki.errors import NotFoundError
from tests.harness.crucible import Crucible
from tests.harness.waiting import wait_until

KEIKI = (sys.executable, "-m", "keiki")


def keiki(*arguments, check=True, **options):
    """Run a command to its end, capturing its text."""
    argv = [*KEIKI, *map(str, arguments)]
    done = subprocess.run(argv, capture_output=True, text=True, check=False, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


class Server:
    """Once started, it has `url` (E2B's listener), `crucible_url`, `key` and `environment`, and
    an authenticated httpx client for each listener: `api` and `crucible`.
    """

    def __init__(self, isolation, *flags, program=KEIKI, fresh=False):
        """Unless `fresh`, its data folder starts with the `base` template and a key."""
        folder = isolation.new_folder("server")
        self.data_dir = folder / "data"
        self.log_path = folder / "log"
        self.log_path.touch()
        self.flags = flags
        self.process = None
        self._isolation = isolation
        self._program = program
        self._ports = (0, 0)
        if not fresh:
            copy_used_folder(isolation, self.data_dir)

    @property
    def pid(self):
        return self.process.pid

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def sdk(self):
        """Keyword arguments that point one SDK call here: `Sandbox.create(**server.sdk)`."""
        return {"api_url": self.url, "sandbox_url": self.url, "api_key": self.key}

    def start(self, *flags):
        """Start, on the same folder and ports as last time, and with new flags if given."""
        from keiki.core import read_first_key

        self.flags = flags or self.flags
        ports = ("--port", self._ports[0], "--crucible-port", self._ports[1])
        argv = [*self._program, "serve", "--data-dir", self.data_dir, *ports, *self.flags]
        with self.log_path.open("a") as log:
            self.process = subprocess.Popen(
                list(map(str, argv)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                start_new_session=True,
            )
        self._isolation.stop_at_exit(self.pid)
        address = wait_until(self._address, "the server to start", timeout=170)

        self.url, self.crucible_url = address.e2b_url, address.crucible_url
        self._ports = (httpx.URL(self.url).port, httpx.URL(self.crucible_url).port)
        self.key = read_first_key(self.data_dir)
        self.environment = address.environment(self.key)
        headers = {"X-API-Key": self.key}
        self.api = httpx.Client(base_url=self.url, headers=headers, timeout=120, verify=False)
        self.crucible = Crucible(self.crucible_url, self.key)
        return self

    def stop(self, number=signal.SIGTERM):
        """Return its exit status."""
        self.process.send_signal(number)
        return self.process.wait(timeout=120)

    def restart(self, *flags):
        assert self.stop() == 0, self.log
        return self.start(*flags)

    def cli(self, *arguments, check=True):
        """Run a command on this data folder: `server.cli("keys", "list").stdout`."""
        return keiki(*arguments, "--data-dir", self.data_dir, check=check)

    def sandbox_ids(self):
        """Of every sandbox that `key` can see, running or paused."""
        ids, query = set(), {}
        while True:
            reply = self.api.get("/v2/sandboxes", params=query).raise_for_status()
            ids.update(sandbox["sandboxID"] for sandbox in reply.json())
            if not (token := reply.headers.get("X-Next-Token")):
                return ids
            query = {"nextToken": token}

    def _address(self):
        assert self.running, f"the server exited with {self.process.returncode}:\n{self.log}"
        try:
            return find_server(self.data_dir)
        except NotFoundError:
            return None


def copy_used_folder(isolation, target):
    subprocess.run(["cp", "-a", "--reflink", _used_folder(isolation), target], check=True)


@functools.cache
def _used_folder(isolation):
    """Building `base` takes seconds, so one server does it for all. Its pool is an image."""
    first = Server(isolation, fresh=True)
    first.data_dir.mkdir(0o700)
    make_image(first.data_dir / "pool.xfs")
    assert first.start().stop() == 0, first.log
    return first.data_dir.rename(first.data_dir.with_name("used"))
