"""Both ends of the network benchmark. Its text runs in a sandbox and on the host alike."""

import socket
import sys
import threading
import time
from contextlib import suppress

BLOCK = memoryview(bytearray(1 << 20))


def answer(client: socket.socket) -> None:
    """`GET /<count>` gives that many bytes."""
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with client, suppress(ConnectionError):
        while request := client.recv(65536):
            size = int(request.split()[1][1:])
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size, socket.MSG_MORE)
            while size:
                size -= client.send(BLOCK[:size])


def serve(port: int) -> None:
    with socket.create_server(("", port)) as listener:
        print("listening", flush=True)
        while True:
            threading.Thread(target=answer, args=[listener.accept()[0]]).start()


def fetch(port: int, host: str, size: int) -> None:
    start = time.perf_counter()
    with socket.create_connection((host, port), timeout=60) as server:
        server.settimeout(None)
        server.sendall(b"GET /%d HTTP/1.1\r\nHost: bench.test\r\n\r\n" % size)
        server.shutdown(socket.SHUT_WR)
        while count := server.recv_into(BLOCK):
            size -= count
    assert size < 0
    print(time.perf_counter() - start)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(int(sys.argv[2]))
    else:
        for _ in range(int(sys.argv[5])):
            fetch(int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
