"""Search a game that has no undo and no saved games, by rolling back its process."""

from keiki import Sandbox

# Its doors exist only in its memory. A wrong one is fatal.
GAME = """
import random, socket
doors = random.choices("abc", k=4)
listener = socket.create_server(("127.0.0.1", 7000))
while doors:
    with listener.accept()[0] as client:
        if client.recv(2).decode().strip() != doors.pop(0):
            client.sendall(b"dead")
            break
        client.sendall(b"onward" if doors else b"won")
"""


def play(sandbox: Sandbox, door: str) -> str:
    return sandbox.commands.run(f"exec 3<>/dev/tcp/127.0.0.1/7000; echo {door} >&3; cat <&3").stdout


def search(sandbox: Sandbox, path: str = "") -> str | None:
    here = sandbox.create_snapshot()
    for door in "abc":
        outcome = play(sandbox, door)
        print(f"{path + door:4} {outcome}")
        if outcome == "won":
            return path + door
        if outcome == "onward" and (found := search(sandbox, path + door)):
            return found
        sandbox.rollback(here)
    return None


sandbox = Sandbox.create()
try:
    sandbox.files.write("game.py", GAME)
    sandbox.commands.run("python3 game.py", background=True)
    sandbox.commands.run("until ss -ltn | grep -q :7000; do sleep 0.05; done")
    print("the way out:", search(sandbox))
finally:
    sandbox.kill_tree(snapshots=True)
