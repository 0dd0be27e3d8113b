"""Each test commits real changes, and none cleans up."""

import pytest


def users(stack, method):
    return int(stack.commands.run(f"curl -fs -X {method} 127.0.0.1:8000").stdout)


def test_deleting_everyone(stack):
    assert users(stack, "DELETE") == 0


@pytest.mark.parametrize("signups", [1, 2, 3])
def test_signing_up(stack, signups):
    for _ in range(signups):
        users(stack, "POST")
    assert users(stack, "GET") == 10_000 + signups
