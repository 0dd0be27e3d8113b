"""Variables in a step's arguments. Nothing is run to expand them."""

import re
from collections.abc import Mapping

from keiki.core import limits
from keiki.errors import InvalidError

_NAME = "[A-Za-z_][A-Za-z0-9_]*"
_WORD = rf"(?:\$\{{{_NAME}\}}|[^{{}}])*+"
_VARIABLE = re.compile(rf"\$(?:({_NAME})|\{{({_NAME})(?:(:?[-+?]|##?|%%?|//?)({_WORD}))?\}})")
_MAX_PATTERN = 100


def expand(text: str, env: Mapping[str, str]) -> str:
    """Replace `$NAME`, and `${NAME}` with any of a Dockerfile's modifiers, as a shell does."""
    size = len(text)

    def value_of(match: re.Match[str]) -> str:
        nonlocal size
        value, operator = env.get(name := match[1] or match[2]), match[3] or ""
        is_set = bool(value) if operator.startswith(":") else value is not None
        before = value = value or ""
        match operator[-1:]:
            case "-" if not is_set:
                value = expand(match[4], env)
            case "+" if is_set:
                value = expand(match[4], env)
            case "?" if not is_set:
                raise InvalidError(f"{name[:100]}: {match[4][:500] or 'it is not set'}")
            case "#" | "%":
                value = _trim(value, operator, expand(match[4], env))
            case "/":
                old, _, new = match[4].partition("/")
                value = _substitute(value, operator, expand(old, env), expand(new, env))
        _check_size(size := size + max(len(before), len(value)))
        return value

    return _VARIABLE.sub(value_of, text)


def _check_size(size: int) -> None:
    if size > limits.MAX_ENV_BYTES:
        raise InvalidError(f"A value grows past {limits.MAX_ENV_BYTES} bytes when expanded")


def _trim(value: str, operator: str, pattern: str) -> str:
    # With more stars, a match could take time that grows as a power of the value's length.
    if pattern.count("*") > 1 or "[" in pattern or len(pattern) > _MAX_PATTERN:
        raise InvalidError(
            f"The pattern after {operator!r} takes up to {_MAX_PATTERN} characters, "
            "with one '*' at most and no '['"
        )
    direction = -1 if "%" in operator else 1
    wildcards = {"*": ".*" if len(operator) == 2 else ".*?", "?": "."}
    regex = "".join(wildcards.get(each) or re.escape(each) for each in pattern[::direction])
    return re.sub(rf"(?s)\A{regex}", "", value[::direction], count=1)[::direction]


def _substitute(value: str, operator: str, old: str, new: str) -> str:
    if re.search(r"[*?\[]|^[#%]", old):
        raise InvalidError(f"{operator!r} replaces plain text only, not the pattern {old[:50]!r}")
    count = (value.count(old) if operator == "//" else 1) if old else 0
    _check_size(count * len(new))
    return value.replace(old, new, count)
