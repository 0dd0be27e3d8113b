"""What follows a fork: trying things in copies, comparing them, keeping one, and undoing."""

from keiki.core.branching.diffs import Difference, DiffQuery, Diffs
from keiki.core.branching.lineage import Lineage, Node
from keiki.core.branching.mapping import Keep, Mapper, Task, TaskResult
from keiki.core.branching.replacing import Replacer

__all__ = [
    "DiffQuery",
    "Difference",
    "Diffs",
    "Keep",
    "Lineage",
    "Mapper",
    "Node",
    "Replacer",
    "Task",
    "TaskResult",
]
