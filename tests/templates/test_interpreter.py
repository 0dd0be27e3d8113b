"""E2B's code interpreter SDK, against real kernels."""

import base64
import re
import threading

import httpx
import pytest
from e2b import NotFoundException, SandboxException, Template, TimeoutException
from e2b_code_interpreter import Sandbox

from tests.harness import wait_until

DRAW = "import random, numpy; print(random.random(), numpy.random.rand())"
SPIN = "import pathlib; pathlib.Path('spinning').touch()\nwhile True: pass"


@pytest.fixture
def notebook(server):
    return Sandbox.create(envs={"SET": "at create"})


def printed(notebook, code, **options):
    execution = notebook.run_code(code, **options)
    assert execution.error is None
    return "".join(execution.logs.stdout).strip()


def test_cells_share_state_and_report_errors(notebook):
    first = notebook.run_code("import sys; x = 'a'; print('out'); print('err', file=sys.stderr); x")
    assert (first.text, first.logs.stdout, first.logs.stderr) == ("a", ["out\n"], ["err\n"])
    failed = notebook.run_code("x + 1")
    assert (failed.error.name, failed.execution_count) == ("TypeError", first.execution_count + 1)
    assert "x + 1" in failed.error.traceback
    assert printed(notebook, "\ufeffprint(\r\n1)\r\n") == "1"
    left = notebook.run_code("exit(2); x = 'b'")
    assert (left.error.name, left.error.value, notebook.run_code("x").text) == (
        "SystemExit",
        "2",
        "a",
    )
    assert printed(notebook, "!pwd") == "/home/user"
    many = printed(notebook, "for n in range(3000): print(n, flush=True)")
    assert many.split() == list(map(str, range(3000)))

    assert notebook.run_code("import os; os._exit(1)").error.name == "KernelDied"
    assert (
        printed(notebook, "import os; print(os.environ['SET'], 'x' in dir())") == "at create False"
    )


def test_output_arrives_while_the_cell_runs(notebook):
    code = "import os, time; print('waiting')\nwhile not os.path.exists('go'): time.sleep(0.01)"
    execution = notebook.run_code(code, on_stdout=lambda _: notebook.files.write("go", ""))
    assert execution.logs.stdout == ["waiting\n"]


def test_tables_pictures_and_charts(notebook):
    notebook.run_code("import pandas; days = pandas.to_datetime(['2020-01-02', None])")
    (table,) = notebook.run_code("pandas.DataFrame({'n': [1, None], 'day': days})").results
    assert table.html.count("<tr") == 3
    assert table.data == {"n": [1, None], "day": ["2020-01-02T00:00:00", None]}
    code = (
        "import matplotlib.pyplot as plt; plt.bar(['a', 'b'], [3, 4]); plt.title('T'); plt.show()"
    )
    (plot,) = notebook.run_code(code).results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")
    bars = [(bar.label, float(bar.value)) for bar in plot.chart.elements]
    assert (plot.chart.title, bars) == ("T", [("a", 3), ("b", 4)])
    (saved,) = notebook.run_code("plt.plot([1]); plt.savefig('a.png'); plt.close()").results
    assert saved.png
    assert notebook.run_code("{'a': [1]}").results[0].json == {"a": [1]}


def test_contexts_are_separate_kernels(notebook):
    notebook.run_code("x = 1")
    other = notebook.create_code_context(cwd="/tmp")
    assert (
        printed(notebook, "import os; y = 1; print('x' in dir(), os.getcwd())", context=other)
        == "False /tmp"
    )
    assert other.id in [each.id for each in notebook.list_code_contexts()]
    notebook.restart_code_context(other)
    assert notebook.run_code("y", context=other).error.name == "NameError"
    notebook.remove_code_context(other)
    with pytest.raises(NotFoundException):
        notebook.run_code("1", context=other)
    with pytest.raises(SandboxException, match="No kernel for 'cobol'"):
        notebook.run_code("1", language="cobol")
    assert notebook.run_code("x").text == "1"


@pytest.mark.parametrize(
    ("language", "assign", "show", "spin"),
    [
        ("python", "import os; x = 7", "print(x, os.environ['SET'])", "while True: pass"),
        pytest.param("bash", "x=7", 'echo $x "$SET"', "sleep 600", marks=pytest.mark.heavy),
        (
            "js",
            "import os, { EOL as end } from 'os'\nconst x = await 6 + end.length",
            "console.log(x, process.env.SET)",
            "for (;;);",
        ),
    ],
)
def test_each_language_has_variables_and_survives_a_timeout(notebook, language, assign, show, spin):
    assert printed(notebook, assign, language=language) == ""
    assert printed(notebook, show, language=language, envs={"SET": "it's $own"}) == "7 it's $own"
    with pytest.raises(TimeoutException):
        notebook.run_code(spin, language=language, timeout=0.5)
    assert printed(notebook, show, language=language, timeout=10) == "7 at create"
    assert notebook.run_code("missing_name()x", language=language).error


def test_a_fork_in_mid_cell_frees_the_copy_and_keeps_its_variables(notebook):
    notebook.run_code("x = 42")
    outcome = []

    def spin():
        with pytest.raises(TimeoutException):
            notebook.run_code(SPIN, timeout=2)
        outcome.append("timed out")

    (thread := threading.Thread(target=spin)).start()
    wait_until(lambda: notebook.files.exists("spinning"), "the cell to start")
    (copy,) = notebook.fork(timeout=60)
    code = "import os; print(x, os.environ['E2B_SANDBOX_ID'])"
    assert printed(copy, code, timeout=10) == f"42 {copy.sandbox_id}"
    thread.join()
    assert outcome
    assert printed(notebook, code, timeout=10) == f"42 {notebook.sandbox_id}"


def test_random_numbers_differ_unless_seeded(notebook):
    def draws(*notebooks):
        return [
            len(set(kind))
            for kind in zip(*(printed(n, DRAW).split() for n in notebooks), strict=True)
        ]

    assert draws(notebook, Sandbox.create()) == [2, 2]
    assert draws(notebook, *notebook.fork(count=2, timeout=60)) == [3, 3]
    notebook.run_code("random.seed(42); numpy.random.seed(42)")
    assert draws(notebook, *notebook.fork(count=2, timeout=60)) == [1, 1]


def test_it_comes_back_from_a_pause_without_memory(notebook, server):
    notebook.run_code("open('kept', 'w').close(); x = 1")
    path = f"/sandboxes/{notebook.sandbox_id}/pause"
    server.api.post(path, json={"memory": False}).raise_for_status()
    code = "import os; print(os.path.exists('kept'), 'x' in dir(), os.environ['SET'])"
    assert printed(notebook.connect(), code) == "True False at create"


def test_a_cell_needs_the_access_token(notebook, server):
    headers = {"E2b-Sandbox-Id": notebook.sandbox_id, "E2b-Sandbox-Port": "49999"}
    reply = httpx.post(f"{server.url}/execute", headers=headers, json={"code": "open('ran', 'w')"})
    assert (reply.status_code, notebook.files.exists("ran")) == (401, False)


def test_a_template_can_extend_it(build):
    build(Template().from_template("code-interpreter-v1").run_cmd("echo 'value = 5' > mine.py"))
    assert Sandbox.create(build.name).run_code("import mine; mine.value").text == "5"


@pytest.mark.heavy
def test_setup_builds_it_with_or_without_a_server(start_server):
    server = start_server()
    assert server.stop() == 0
    assert "Built code-interpreter-v1" in server.cli("setup", "--code-interpreter").stdout
    server.start()
    made = server.crucible.get("/metrics").text
    assert "Built code-interpreter-v1" in server.cli("setup", "--code-interpreter").stdout
    captures = re.compile(r'keiki_operation_seconds_count{operation="capture"} .*')
    assert captures.findall(server.crucible.get("/metrics").text) == captures.findall(made)
    assert Sandbox.create(**server.sdk).files.exists("/var/log/notebook.log")
