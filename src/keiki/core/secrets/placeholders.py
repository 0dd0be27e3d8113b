"""What stands for a secret in the headers of a network rule."""

import re
from collections.abc import Iterable

from keiki.network import HeaderRule

PLACEHOLDER = re.compile(r"\$\{e2b\.[^{}]*\}")
_RANDOMIZED = "${e2b.secrets.v2."


def of_name(name: str) -> str:
    return f"${{e2b.secrets.{name}}}"


def of_token(token: str) -> str:
    return f"{_RANDOMIZED}{token}}}"


def is_randomized(text: str) -> bool:
    """Whether it holds a placeholder that the guest must present, and that is not to be shown."""
    return _RANDOMIZED in text


def found_in(rules: Iterable[HeaderRule]) -> list[str]:
    values = (value for rule in rules for _, value in rule.headers)
    return [placeholder for value in values for placeholder in PLACEHOLDER.findall(value)]
