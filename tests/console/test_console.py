import json

import httpx
import pytest

from keiki import Sandbox
from tests.console.browser import CONTROL
from tests.harness import wait_until

MARKUP = "<img src=x onerror=alert(1)><b id=injected>"


def select(page, sandbox):
    page.click(f"#node-{sandbox.sandbox_id} code")
    page.find("#title", sandbox.sandbox_id)


def act(page, button, note):
    page.click("#actions button", button)
    if button in ("Roll back", "Promote", "Kill"):
        page.click("dialog button", button)
    page.find(".toast", note)


def test_the_page_is_locked_down_and_holds_nothing_without_a_key(server, chromium, sandbox):
    policy = httpx.get(f"{server.url}/console/").headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert httpx.get(f"{server.url}/console/..%2F__init__.py").status_code == 404
    chromium.open(f"{server.url}/console/")
    chromium.fill("#key", "wrong")
    chromium.press("Enter")
    chromium.find("#login-error", "key")
    assert sandbox.sandbox_id[:8] not in chromium.evaluate("document.body.textContent")


def test_the_buttons_branch_a_sandbox(sandbox, page):
    sandbox.files.write("note", "first")
    select(page, sandbox)
    act(page, "Snapshot", "stored")
    page.click("#actions button", "Fork")
    page.fill("dialog [name=count]", "2")
    page.press("Enter")
    page.find(".toast", "Forked 2")
    nodes = Sandbox.lineage(sandbox.sandbox_id)
    best, other = (Sandbox.connect(node.id) for node in nodes[1:] if node.kind == "sandbox")
    best.files.write("note", "second")

    select(page, best)
    act(page, "Promote", "Promoted")
    page.find("#title", sandbox.sandbox_id)
    assert sandbox.files.read("note") == "second"
    act(page, "Roll back", "Rolled back")
    assert sandbox.files.read("note") == "first"

    select(page, other)
    act(page, "Pause", "Paused")
    page.find(f"#node-{other.sandbox_id}", "paused")
    act(page, "Kill", "Killed")
    page.click(".row", "snapshot")
    page.click("#actions button", "Delete")
    page.click("dialog button", "Delete")
    page.find(".toast", "Deleted")
    assert [node.id for node in Sandbox.lineage(sandbox.sandbox_id)] == [sandbox.sandbox_id]


def test_a_guest_s_text_stays_text(page):
    sandbox = Sandbox.create(metadata={"name": MARKUP, MARKUP: "\u202eright"})
    sandbox.files.write(MARKUP, f"{MARKUP}\n")
    sandbox.commands.run("cat ./*img*")

    page.find(".row", MARKUP)  # The tree is live.
    select(page, sandbox)
    page.find("#facts", f"{MARKUP}\\u202eright")
    page.find(".logs .stdout", MARKUP)
    page.click("#diff-tab")
    page.find("summary", f"/home/user/{MARKUP}")
    page.find(".patch .plus", f"+{MARKUP}")
    page.click("#terminal-tab")
    page.find(".screen")
    page.type("cat ./*img*", "Enter")
    page.find(".screen", MARKUP)
    assert page.evaluate("document.querySelector('#injected, img[src=x]')") is None


BACKLOG = """(async () => {
    const { Shell } = await import("./shell.js");
    const { showTerminal } = await import("./terminal.js");
    const replies = ["old\\r\\n".repeat(100_000), "new"], { output } = Shell.prototype;
    Shell.prototype.output = async function* () {
        yield new TextEncoder().encode(replies.shift());
    };
    const panel = document.querySelector("#panel .terminal");
    const show = (signal) => showTerminal(panel, { id: "none" }, { signal, clicked: true });
    const first = new AbortController(), left = show(first.signal);
    await new Promise((resolve) => setTimeout(resolve));
    first.abort();
    await Promise.all([left, show(new AbortController().signal)]);
    Shell.prototype.output = output;
    await new Promise(requestAnimationFrame);
    return panel.querySelector(".screen").textContent.trim().slice(-6);
})()"""


def test_a_terminal_that_is_opened_again_shows_its_backlog_first(sandbox, page):
    select(page, sandbox)
    page.click("#terminal-tab")
    page.find(".screen", "$")
    assert page.evaluate(BACKLOG) == "oldnew"


def test_the_terminal_survives_a_flood_and_a_look_elsewhere(sandbox, page):
    select(page, sandbox)
    page.click("#terminal-tab")
    page.find(".screen")
    page.type("kept=日本$((6*7)); yes flood$kept", "Enter")
    page.find(".screen", "flood日本42")
    page.press("c", CONTROL)
    page.click("#logs-tab")
    page.click("#terminal-tab")
    page.find(".screen")
    page.type("echo still$kept", "Enter")
    page.find(".screen", "still日本42")
    page.click("#sign-out")
    page.find("#login")
    wait_until(lambda: not sandbox.commands.list(), "the shell to end with the page")


SCREENS = {
    "abcdefgh": ["abcdef", "gh", ""],
    "abcdef\r\nx": ["abcdef", "x", ""],
    "1\r\n2\r\n3\r\n4": ["2", "3", "4"],
    "abc\x1b[2D\x1b[P\x1b[2;3Hx": ["ac", "  x", ""],
    "abc\r\x1b[2@x": ["x abc", "", ""],
    "abc\x1b[2G\x1b[K": ["a", "", ""],
    "1\r\n2\r\n3\x1b[1;2r\x1b[2;1H\nx": ["2", "x", "3"],
    "1\r\n2\x1b[H\x1bM0": ["0", "1", "2"],
    "1\r\n2\r\n3\x1b[2;1H\x1b[M": ["1", "3", ""],
    "main\x1b[?1049hother\x1b[?1049l!": ["main!", "", ""],
    "\x1b]0;title\x07\x1b]8;;url\x1b\\\x1b[38;5;1ma\x1b[>4;2m": ["a", "", ""],
    "abcde日e\u0301": ["abcde", "日e\u0301", ""],
    "\x1b(0lqk\x1b(Bq": ["┌─┐q", "", ""],
    "\x1b[99999999;99999999Hx\x1b[99999999L": ["", "", ""],
}
FUZZ = """
    let seed = 1;
    const pick = (items) => items[(seed = seed * 48271 % 2147483647) % items.length];
    const sequence = () => `\\x1b[${pick(["", 1, 2, 9999, "2;3", "?7", "?1049"])}` +
        pick("ABCDEFGHJKLMPSTX@bdhlmrsu");
    const screen = new Screen(6, 3, () => {});
    for (let step = 0; step < 20000; step++) {
        if (step % 50 === 0) screen.resize(pick([2, 6, 9]), pick([1, 3, 5]));
        screen.write(sequence() + pick([..."a日\\u0301\\n\\r\\b\\t", "\\x1bM", "\\x1b8"]));
        const { lines, rows, cols, x, y } = screen;
        const whole = lines.length === rows && lines.every((line) => line.length === cols);
        if (!(whole && x >= 0 && x <= cols && y >= 0 && y < rows)) return step;
    }
    return "whole";
"""


def test_the_screen_follows_xterm_and_keeps_its_shape(page):
    def with_screen(code):
        return page.evaluate(f"import('./screen.js').then(({{Screen}}) => {{ {code} }})")

    shown = with_screen(f"""return {json.dumps(list(SCREENS))}.map((text) => {{
        const screen = new Screen(6, 3, () => {{}});
        screen.write(text);
        return screen.lines.map((line) => line.map((cell) => cell.text).join("").trimEnd());
    }})""")
    assert dict(zip(SCREENS, shown, strict=True)) == SCREENS
    assert with_screen(FUZZ) == "whole"


@pytest.mark.heavy
@pytest.mark.timeout(600)
def test_a_thousand_sandboxes_cost_a_screenful_of_rows(page):
    root = Sandbox.create(timeout=900)
    for batch in range(10):
        *_, last = root.fork(900, 100, metadata={"batch": str(batch)})
    page.find("#running", "1,001")
    select(page, root)
    assert page.evaluate("document.querySelectorAll('#rows .row').length") < 50
    page.press("End")
    page.find("#facts", "batch9")
    page.fill("#filter", last.sandbox_id)
    assert page.evaluate("document.querySelectorAll('#rows .row').length") == 2
    root.kill_tree()
