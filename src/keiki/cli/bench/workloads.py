"""Forks of real programs, until every copy has answered a request that uses its state."""

import math
import shlex
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from keiki import images
from keiki.cli.bench import fan_out
from keiki.cli.bench.fan_out import Question
from keiki.cli.bench.figures import Row, Samples, cores
from keiki.cli.bench.rig import Rig

_PACKAGES = ("postgresql", "python3-ipykernel", "python3-pandas", "python3-psycopg2", "webpack")
_COPIES = 20
_PORT = 8000

_SERVE = f"""
from http.server import BaseHTTPRequestHandler, HTTPServer
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = str(answer()).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)
HTTPServer(("127.0.0.1", {_PORT}), Handler).serve_forever()
"""

_NOTEBOOK = """
from jupyter_client.manager import start_new_kernel
_, kernel = start_new_kernel()
def evaluate(code, expression):
    reply = kernel.execute(code, user_expressions={"x": expression}, reply=True)
    return reply["content"]["user_expressions"]["x"]["data"]["text/plain"]
evaluate("import numpy, pandas\\nframe = pandas.DataFrame(numpy.ones((2_500_000, 10)))", "0")
def answer():
    return evaluate("", "int(frame[3].sum())")
"""

_DATABASE = """
import psycopg2
cursor = psycopg2.connect(host="127.0.0.1", user="postgres").cursor()
def answer():
    cursor.execute("select sum(abalance + 1) from pgbench_accounts where aid <= 10000")
    return cursor.fetchone()[0]
"""
_START_DATABASE = """
sed -i 's/scram-sha-256/trust/' /etc/postgresql/*/main/pg_hba.conf
service postgresql start && pgbench -i --scale=5 --host=127.0.0.1 --username=postgres postgres
"""

_DEV_SERVER = f"""
const fs = require("fs"), names = [...Array(500).keys()].map(n => `./m${{n}}.js`);
names.forEach((name, n) => fs.writeFileSync(name, `export default ${{n}};`));
fs.writeFileSync("index.js", names.map(name => `import "${{name}}";`).join(""));
let built;
const server = require("http").createServer((_, reply) => reply.end(`${{built.modules.size}}`));
require("webpack")({{entry: "./index.js", mode: "development", watch: true}}, (_, stats) => {{
    if (!built) server.listen({_PORT}, "127.0.0.1");
    built = stats.compilation;
}});
"""

_CHECKOUT = """
import os, subprocess
for n in range(50_000):
    os.makedirs(f"{n // 50}", exist_ok=True)
    with open(f"{n // 50}/{n}.txt", "w") as file:
        file.write(f"{n % 500}\\n" * 200)
git = "git -c user.name=- -c user.email=- -c gc.auto=0"
subprocess.run(f"{git} init -q && {git} add . && {git} commit -qm all", shell=True, check=True)
def answer():
    return subprocess.check_output(["git", "show", "HEAD:999/49999.txt"]).split()[0].decode()
"""


@dataclass(frozen=True)
class _Workload:
    name: str
    server: tuple[str, ...]
    answer: bytes
    before: str = "true"

    @property
    def script(self) -> str:
        return f"""set -e; mkdir /srv/app; cd /srv/app
            ({self.before}) > /tmp/log 2>&1 || {{ cat /tmp/log >&2; exit 1; }}
            NODE_PATH=/usr/share/nodejs {shlex.join(self.server)} > /tmp/log 2>&1 &
            until curl -sf 127.0.0.1:{_PORT} > /dev/null; do
                kill -0 $! || {{ cat /tmp/log >&2; exit 1; }}; sleep 0.1
            done"""


_WORKLOADS = (
    _Workload("a notebook, 200 MB data frame", ("python3", "-c", _NOTEBOOK + _SERVE), b"2500000"),
    _Workload(
        "PostgreSQL with an app", ("python3", "-c", _DATABASE + _SERVE), b"10000", _START_DATABASE
    ),
    _Workload("a webpack dev server", ("node", "-e", _DEV_SERVER), b"504"),
    _Workload("a new checkout of 50,000 files", ("python3", "-c", _CHECKOUT + _SERVE), b"499"),
)


def prepare() -> images.Images:
    return images.prepare(base_packages=_PACKAGES)


async def rows(outer: Rig) -> AsyncIterator[Row]:
    (folder := outer.folder / "workloads").mkdir()
    flags = (f"--base-packages={name}" for name in _PACKAGES)
    async with Rig.open(folder, prepare(), outer.runs, *flags) as rig:
        for workload in _WORKLOADS:
            yield await _row(rig, workload)


async def _row(rig: Rig, workload: _Workload) -> Row:
    """Each run has a new source, on both sides."""
    question, ours, theirs = Question(_PORT, "/", workload.answer), Samples(), Samples()
    own = Samples()
    for _ in range(rig.runs):
        source = await rig.create()
        await rig.run(source, "sh", "-c", workload.script)
        await own.time(partial(question.ask_all, rig, [source]))
        await fan_out.in_keiki(rig, source, _COPIES, question, ours)
        await rig.clear()
        async with (await rig.plain()).source(workload.script) as original:
            await fan_out.in_plain(original, _COPIES, question, theirs)
    floor = min(own.values) * math.ceil(_COPIES / cores())
    return Row(f"Fork {_COPIES} copies of {workload.name}", ours, theirs, "plain CRIU", floor=floor)
