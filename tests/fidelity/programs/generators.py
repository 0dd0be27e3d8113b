"""Answers with a draw from Python's generator, then from OpenSSL's: here, in a thread, in Node."""

import random
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE

from dialogue import answer

NODE = "process.stdin.on('data', () => console.log(crypto.randomBytes(16).toString('hex')))"
node = subprocess.Popen(["node", "-e", NODE], stdin=PIPE, stdout=PIPE, text=True)
thread = ThreadPoolExecutor(1)


def draw():
    print(file=node.stdin, flush=True)
    here, there = ssl.RAND_bytes(16), thread.submit(ssl.RAND_bytes, 16).result()
    return random.random(), here.hex(), there.hex(), node.stdout.readline()


answer(draw)
