"""A process that keeps one word in memory only, and short ways to drive a sandbox."""

PORT = 7000
MEMORY = f"""
import os, socket, sys
word, listener = sys.argv[1].encode(), socket.create_server(("", {PORT}))
if os.fork():
    os._exit(0)
os.closerange(0, 3)
while True:
    with listener.accept()[0] as client:
        line = client.recv(4096).split()
        word = line[1] if line[:1] == [b"set"] else word
        client.sendall(b"HTTP/1.0 200 OK\\r\\n\\r\\n" * (line[:1] == [b"GET"]) + word)
"""


def run(sandbox, script, **options):
    return sandbox.commands.run(script, **options).stdout.strip()


def start_memory(sandbox, word):
    sandbox.files.write("memory.py", MEMORY)
    run(sandbox, f"python3 -S memory.py {word}")


def recall(sandbox, order="get"):
    return run(sandbox, f"exec 3<>/dev/tcp/127.0.0.1/{PORT}; echo {order} >&3; cat <&3")


def remember(sandbox, word):
    assert recall(sandbox, f"set {word}") == word


def fork(sandbox, **options):
    [copy] = sandbox.fork(300, **options)
    assert not isinstance(copy, Exception), copy
    return copy


def kinds(changes):
    return {change.path: change.kind for change in changes}
