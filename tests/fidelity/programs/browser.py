"""Adds each word to a page of headless Chromium, over one DevTools connection."""

import base64
import itertools
import json
import subprocess
import time
import urllib.request
from contextlib import suppress

import websocket
from dialogue import answer

FLAGS = ["--headless", "--no-sandbox", "--remote-debugging-port=9222", "--user-data-dir=profile"]
FILL = "window.heap = Array.from({length: 1e6}, (_, i) => ({i, text: `item ${i}`})); 0"
ADD = """document.body.append(Object.assign(document.createElement("p"), {innerText: "%s"}));
         [...document.querySelectorAll("p")].map((p) => p.innerText)"""
numbers = itertools.count(1)


def find_page():
    while True:
        with suppress(OSError), urllib.request.urlopen("http://127.0.0.1:9222/json") as reply:
            for target in json.load(reply):
                if target["type"] == "page":
                    return target["webSocketDebuggerUrl"]
        time.sleep(0.05)


def call(method, **params):
    number = next(numbers)
    devtools.send(json.dumps({"id": number, "method": method, "params": params}))
    while (reply := json.loads(devtools.recv())).get("id") != number:
        pass
    return reply["result"]


def add(word):
    words = call("Runtime.evaluate", expression=ADD % word, returnByValue=True)["result"]["value"]
    assert base64.b64decode(call("Page.captureScreenshot")["data"]).startswith(b"\x89PNG")
    return words


with open("chromium.log", "w") as log:
    subprocess.Popen(["chromium", *FLAGS, "about:blank"], stdout=log, stderr=log)
devtools = websocket.create_connection(find_page(), suppress_origin=True)
call("Runtime.evaluate", expression=FILL)
answer(add)
