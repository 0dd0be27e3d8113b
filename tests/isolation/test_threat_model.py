import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_every_promise_names_tests_that_exist():
    page = (ROOT / "docs/security.md").read_text()
    promises = page[page.index("## Promises") : page.index("## How the limits work")]
    rows = [row for row in re.findall(r"^\| .*", promises, re.MULTILINE) if "| Test |" not in row]
    source = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    defined = set(re.findall(r"def (test_\w+)", source))
    assert rows
    for row in rows:
        named = set(re.findall(r"`(test_\w+)`", row))
        assert named, row
        assert named <= defined
