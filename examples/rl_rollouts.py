"""Sample groups of rollouts from one paused state, and learn from each group's advantages."""

import asyncio
import statistics

from keiki import AsyncSandbox, Task

# Every rollout starts from the same state, and is free to wreck it.
ENVIRONMENT = """
import socket
position, goal = 0.0, 7.0
listener = socket.create_server(("127.0.0.1", 7000))
while True:
    with listener.accept()[0] as client:
        position += float(client.recv(64))
        client.sendall(str(-abs(goal - position)).encode())
"""
POLICY = """
import os, random, socket
random.seed(os.environ["SEED"])
action = random.gauss(float(os.environ["MEAN"]), 2)
with socket.create_connection(("127.0.0.1", 7000)) as environment:
    environment.sendall(str(action).encode())
    print(action, environment.recv(64).decode())
"""
GROUP, STEPS = 8, 4


async def main() -> None:
    async with await AsyncSandbox.create() as parent:
        await parent.files.write("environment.py", ENVIRONMENT)
        await parent.files.write("policy.py", POLICY)
        await parent.commands.run("setsid --fork python3 environment.py &>environment.log")
        await parent.commands.run("until ss -ltn | grep -q :7000; do sleep 0.05; done")
        await parent.pause()  # It now holds no process, and its forks need no capture.

        mean = 0.0
        for step in range(STEPS):
            group = [Task(envs={"SEED": f"{step}-{n}", "MEAN": str(mean)}) for n in range(GROUP)]
            results = await parent.map(group, cmd="python3 policy.py")
            rollouts = [[float(word) for word in result.stdout.split()] for result in results]
            rewards = [reward for _, reward in rollouts]
            baseline, spread = statistics.mean(rewards), statistics.stdev(rewards)
            mean += statistics.mean((r - baseline) / spread * (a - mean) for a, r in rollouts)
            print(f"step {step}: mean reward {baseline:.2f}")


asyncio.run(main())
