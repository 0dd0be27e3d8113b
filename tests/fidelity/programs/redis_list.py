"""Pushes each word over one connection, and reads the list back from a background save."""

import socket
import subprocess
import time

from dialogue import answer

subprocess.run(["redis-server", "--daemonize", "yes", "--appendonly", "yes"], capture_output=True)
while (connection := socket.socket()).connect_ex(("127.0.0.1", 6379)):
    time.sleep(0.01)
replies = connection.makefile()


def cli(*arguments):
    return subprocess.check_output(["redis-cli", *arguments], text=True).split()


def add(word):
    connection.sendall(f"RPUSH words {word}\r\nBGSAVE\r\n".encode())
    length, saving = replies.readline(), replies.readline()
    assert saving.startswith("+Background"), saving
    while "rdb_bgsave_in_progress:0" not in (status := cli("info", "persistence")):
        time.sleep(0.01)
    assert {"rdb_last_bgsave_status:ok", "aof_last_write_status:ok"} <= set(status)
    subprocess.run(["redis-check-rdb", "dump.rdb"], check=True, capture_output=True)
    words = cli("lrange", "words", "0", "-1")
    assert int(length[1:]) == len(words)
    return words


answer(add)
