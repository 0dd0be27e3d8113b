"""The instructions that a stored guest may have chosen to use, and so needs wherever it goes on."""

import functools
import platform
import re
from collections.abc import Collection
from pathlib import Path

from keiki.errors import EngineError

# x86 also lists mitigations and the like, which come and go with kernels and microcode.
_X86_INSTRUCTIONS = re.compile(
    r"(s?sse|avx|amx|bmi|xsave).*|v?(aes|pclmulqdq)|pni|fma|f16c|abm|adx|gfni|sha_ni|movbe|popcnt"
    r"|rdrand|rdseed|rdtscp|rdpid|fsgsbase|pku|rtm|cx16|clflushopt|clwb|serialize|waitpkg"
)


@functools.cache
def features() -> tuple[str, ...]:
    line = re.search(r"^(flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    names = line[2].split() if line else []
    if line and line[1] == "flags":
        names = [name for name in names if _X86_INSTRUCTIONS.fullmatch(name)]
    return platform.machine(), *sorted(names)


def require(needed: Collection[str]) -> None:
    if missing := [name for name in needed if name not in features()]:
        raise EngineError(
            f"The snapshot was made on another kind of CPU: this one lacks {', '.join(missing)}",
            hint="Use it on a host like the one that made it.",
        )
