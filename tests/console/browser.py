"""Headless Chromium, driven over its DevTools pipe with real mouse and key events."""

import base64
import itertools
import json
import subprocess

from tests.harness import wait_until

FLAGS = (
    "--headless",
    "--no-sandbox",
    "--no-first-run",
    "--disable-gpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-crash-reporter",
    "--disable-dev-shm-usage",
    "--remote-debugging-pipe",
)
KEY_CODES = {"Enter": 13, "Escape": 27, "End": 35, "ArrowLeft": 37, "ArrowDown": 40}
CONTROL = 2


class Browser:
    """`complaints` collects uncaught exceptions and breaches of the page's security policy."""

    def __init__(self, folder):
        argv = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 < /dev/null >&2', "sh", *FLAGS]
        with (folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                [*argv, f"--user-data-dir={folder}", "about:blank"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={"PATH": "/usr/bin:/bin", "HOME": str(folder)},
            )
        self._numbers = itertools.count(1)
        self._unread = b""
        self._session = {}
        self.complaints = []
        self.requested = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.resize(1280, 760)

    def close(self):
        self._process.communicate(timeout=60)  # It leaves when its pipe closes.

    def call(self, method, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != number:
            self._note(reply.get("method"), reply.get("params"))
        assert "error" not in reply, reply
        return reply["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1(1 << 20)
            assert chunk, "Chromium has ended"
            self._unread += chunk
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def _note(self, event, details):
        if event == "Network.requestWillBeSent":
            self.requested.append(details["request"]["url"])
        elif event == "Runtime.exceptionThrown" or (
            event == "Log.entryAdded" and details["entry"]["source"] == "security"
        ):
            self.complaints.append(details)

    def open(self, url):
        self.call("Page.navigate", url="about:blank")
        self.call("Page.navigate", url=url)

    def resize(self, width, height, scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale}
        self.call("Emulation.setDeviceMetricsOverride", mobile=False, **size)

    def evaluate(self, code):
        reply = self.call(
            "Runtime.evaluate", expression=code, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def find(self, selector, text=""):
        """Wait for a shown and enabled element with this text, and return its middle."""
        code = f"""(() => {{
            const found = [...document.querySelectorAll({json.dumps(selector)})].find((each) =>
                each.checkVisibility() && !each.disabled &&
                each.textContent.includes({json.dumps(text)}));
            const box = found?.getBoundingClientRect();
            return box && {{x: box.x + box.width / 2, y: box.y + box.height / 2}};
        }})()"""
        try:
            return wait_until(lambda: self.evaluate(code), f"{selector} with {text!r}", timeout=30)
        except AssertionError as error:
            error.add_note(f"{self.complaints}\n{self.evaluate('document.body.innerText')}")
            raise

    def click(self, selector, text=""):
        place = self.find(selector, text)
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place)

    def type(self, text, *keys):
        self.call("Input.insertText", text=text)
        for key in keys:
            self.press(key)

    def fill(self, selector, text):
        self.click(selector)
        self.evaluate("document.activeElement.select()")
        self.type(text)

    def press(self, key, modifiers=0):
        event = {"key": key, "modifiers": modifiers, "windowsVirtualKeyCode": KEY_CODES.get(key, 0)}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
