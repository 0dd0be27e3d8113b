"""The local terminal, handed over to a guest's."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

if sys.platform == "win32":
    import ctypes
    import msvcrt

    _VIRTUAL_TERMINAL_INPUT = 0x200
    _VIRTUAL_TERMINAL_OUTPUT = 0x1 | 0x4 | 0x8  # Processed, with sequences, and a bare line feed.
    _UTF_8 = 65001

    @contextmanager
    def raw_mode() -> Iterator[None]:
        console = ctypes.windll.kernel32
        pages = console.GetConsoleCP(), console.GetConsoleOutputCP()
        saved = []
        for descriptor, wanted in enumerate((_VIRTUAL_TERMINAL_INPUT, _VIRTUAL_TERMINAL_OUTPUT)):
            handle, mode = ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)), ctypes.c_ulong()
            if console.GetConsoleMode(handle, ctypes.byref(mode)):
                saved.append((handle, mode))
                console.SetConsoleMode(handle, wanted)
        console.SetConsoleCP(_UTF_8)
        console.SetConsoleOutputCP(_UTF_8)
        try:
            yield
        finally:
            console.SetConsoleCP(pages[0])
            console.SetConsoleOutputCP(pages[1])
            for handle, mode in saved:
                console.SetConsoleMode(handle, mode)

else:
    import termios
    import tty

    @contextmanager
    def raw_mode() -> Iterator[None]:
        saved = termios.tcgetattr(0)
        tty.setraw(0, termios.TCSADRAIN)  # The default would drop what was typed ahead.
        try:
            yield
        finally:
            termios.tcsetattr(0, termios.TCSADRAIN, saved)


def terminal_size() -> tuple[int, int]:
    try:
        columns, rows = os.get_terminal_size(1)
    except OSError:
        columns = rows = 0
    return columns or 80, rows or 24
