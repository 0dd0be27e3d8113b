"""Has a large heap and, when told, a socket that fails a dump. SIGUSR1 closes it, and writes."""

import ctypes
import mmap
import signal
import socket
import sys
import threading

heap = mmap.mmap(-1, 160 << 20, mmap.MAP_PRIVATE)
for offset in range(0, len(heap), mmap.PAGESIZE):
    heap[offset] = 1
udp = socket.socket(type=socket.SOCK_DGRAM)


def go_on():
    signal.sigwait([signal.SIGUSR1])
    udp.close()
    heap[len(heap) // 2] = 2


signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
threading.Thread(target=go_on).start()
for line in sys.stdin:
    if line.strip() == "cork":
        udp.setsockopt(socket.IPPROTO_UDP, 1, 1)
    address = ctypes.addressof(ctypes.c_char.from_buffer(heap, len(heap) // 2))
    print([address, heap[len(heap) // 2]], flush=True)
