"""A sandbox server that forks running sandboxes into copies that share memory.

The names here are the client's. They load on first use, since this file also runs in the server
and in every sandbox's agent.
"""

__all__ = [
    "AsyncSandbox",
    "Change",
    "KilledTree",
    "Node",
    "Sandbox",
    "Task",
    "TaskResult",
    "Variant",
]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from keiki.client.async_sandbox import AsyncSandbox
    from keiki.client.sandbox import Sandbox
    from keiki.client.values import Change, KilledTree, Node, Task, TaskResult, Variant
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'keiki' has no attribute {name!r}")
        module = {"Sandbox": "sandbox", "AsyncSandbox": "async_sandbox"}.get(name, "values")
        return getattr(__import__(f"keiki.client.{module}", fromlist=[name]), name)
