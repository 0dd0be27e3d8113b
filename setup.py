"""Builds the one piece of C, which only the server needs. All else is in pyproject.toml."""

import sys

from setuptools import Extension, setup

# Without a compiler the client still installs, and the server says what it lacks.
ZYGOTE = Extension(
    "keiki.engine.container.libzygote",
    sources=["src/keiki/engine/container/zygote.c"],
    extra_compile_args=["-O2", "-Wall", "-Wextra"],
    optional=True,
)

setup(ext_modules=[ZYGOTE] if sys.platform == "linux" else [])
