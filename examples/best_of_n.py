"""Try several patches at once against a test process that is already warm, and keep the best."""

from keiki import Sandbox, Task

# Stands for a suite whose imports and fixtures are slow. It pays for them once, before the forks.
TEST_SERVER = """
import random, runpy, socket, statistics
CASES = [random.choices(range(100), k=random.randint(1, 9)) for _ in range(20_000)]
EXPECTED = [statistics.median(case) for case in CASES]
listener = socket.create_server(("127.0.0.1", 7000))
while True:
    with listener.accept()[0] as client:
        median = runpy.run_path("repo/stats.py")["median"]
        wrong = sum(median(case) != answer for case, answer in zip(CASES, EXPECTED))
        client.sendall(b"%d" % wrong)
"""
TEST = 'wrong=$(cat </dev/tcp/127.0.0.1/7000); echo "$wrong wrong"; [ "$wrong" = 0 ]'

BUGGY = "def median(xs):\n    return xs[len(xs) // 2]\n"
CANDIDATES = [
    "def median(xs):\n    return sorted(xs)[len(xs) // 2]\n",
    "def median(xs):\n    xs, i = sorted(xs), len(xs) // 2\n    return (xs[i] + xs[~i]) / 2\n",
    "from statistics import median\n",
]

with Sandbox.create() as sandbox:
    sandbox.files.write("repo/stats.py", BUGGY)
    sandbox.files.write("test_server.py", TEST_SERVER)
    sandbox.commands.run("python3 test_server.py", background=True)
    sandbox.commands.run("until cat </dev/tcp/127.0.0.1/7000; do sleep 0.05; done")

    tasks = [Task(files={"repo/stats.py": text}) for text in CANDIDATES]
    results = sandbox.map(tasks, cmd=TEST, keep="all", allow_internet_access=False)
    for result in results:
        print(f"candidate {result.index} {result.status}: {result.stdout.strip()}")

    passed = [result.sandbox for result in results if result.ok]
    best = min(passed, key=lambda copy: len(copy.patch("/home/user/repo")))
    print(best.patch("/home/user/repo").decode())
    best.promote()
    sandbox.kill_tree(keep_root=True)
    print("after the promotion:", sandbox.commands.run(TEST).stdout.strip())
