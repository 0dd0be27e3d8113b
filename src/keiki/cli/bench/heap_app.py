"""The workload of the fork rows: a Python server with a heap, and a process that notices pauses."""

import shlex

PORT = 8000
PAUSE_PORT = 8001
ANSWER = b"%d" % ((64 << 20) - 1)
"""Where /read finds the one byte 255, having searched all that lies before it."""

_SERVE = """
server = socket.create_server(("127.0.0.1", port))
if os.fork():
    os._exit(0)
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
os.dup2(1, 2)
def serve():
    with server.accept()[0] as client:
        body = b"%d" % answer(client.recv(4096).split()[1])
        client.sendall(b"HTTP/1.1 200 OK\\r\\nConnection: close\\r\\n"
                       b"Content-Length: %d\\r\\n\\r\\n%b" % (len(body), body))
"""

_HEAP = f"""
import os, socket, sys, time
port, heap_mib, file_bytes = map(int, sys.argv[1:])
block = os.urandom(1 << 20).replace(b"\\xff", b"\\0")
heap = bytearray(block) * heap_mib
heap[(64 << 20) - 1] = 255
if file_bytes:
    file = open("/home/user/open-for-writing", "wb")
    while file.tell() < file_bytes:
        file.write(block)
    os.fsync(file.fileno())
def answer(path):
    if path == b"/change":
        heap[-10 << 20 :] = os.urandom(10 << 20)
    start = time.perf_counter_ns()
    found = heap.find(255)
    return time.perf_counter_ns() - start if path == b"/cost" else found
{_SERVE}
while True:
    serve()
"""

_PAUSES = f"""
import os, select, socket, sys, time
port, paused = int(sys.argv[1]), 0
def answer(path):
    global paused
    found, paused = paused, 0
    return found
{_SERVE}
last = time.time_ns()
while True:
    asked = select.select([server], [], [], 0.001)[0]
    now = time.time_ns()
    paused, last = paused + (now - last > 3e6) * (now - last), now
    if asked:
        serve()
"""


def start(heap_mib: int, file_bytes: int = 0) -> str:
    """A shell command that returns once the server listens."""
    return shlex.join(["python3", "-c", _HEAP, str(PORT), str(heap_mib), str(file_bytes)])


def start_pause_watch() -> str:
    """Its server answers with the sum of its gaps of over 3 ms, in ns, since it was last asked."""
    return shlex.join(["python3", "-c", _PAUSES, str(PAUSE_PORT)])
