"""The forms of a result that E2B's clients expect beyond IPython's own."""

import functools
import json
import sys
from typing import Any

import IPython.display
from IPython.core.formatters import BaseFormatter, JSONFormatter
from traitlets import ObjectName, Unicode

from .imports import after_import


def register(shell: Any) -> None:
    display = shell.display_formatter
    for kind in (_Table, _Chart, _Json):
        formatter = kind(parent=display)
        display.formatters[formatter.format_type] = formatter
    after_import("PIL.Image", _show_what_is_saved)


def _show_what_is_saved(module: Any) -> None:
    """As on E2B, a picture saved under a name is a result too. That includes `plt.savefig`."""
    save = module.Image.save

    @functools.wraps(save)
    def save_and_show(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
        save(image, fp, *arguments, **options)
        if isinstance(fp, str):
            IPython.display.display(image)

    module.Image.save = save_and_show


def _is(value: object, module: str, name: str) -> bool:
    """Without importing the module: if it is not loaded, nothing is of its class."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _simple(value: Any) -> Any:
    if _is(value, "numpy", "ndarray") or _is(value, "numpy", "generic"):
        return value.tolist()
    if _is(value, "pandas._libs", "NaTType") or _is(value, "pandas._libs.missing", "NAType"):
        return None
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError


def _simple_or_text(value: Any) -> Any:
    try:
        return _simple(value)
    except TypeError:
        return str(value)


def _as_json(value: object, default: Any) -> Any:
    """JSON has no NaN and no infinity, so those become null."""
    try:
        return json.loads(json.dumps(value, default=default), parse_constant=lambda _: None)
    except (TypeError, ValueError, RecursionError):
        return None


class _Table(BaseFormatter):
    format_type = Unicode("e2b/data")
    print_method = ObjectName("_repr_e2b_data_")
    _return_type = (dict, str)

    def __call__(self, value: Any) -> Any:
        if not _is(value, "pandas", "DataFrame"):
            return super().__call__(value)
        columns = {str(name): column.tolist() for name, column in value.items()}
        return _as_json(columns, _simple_or_text)


class _Chart(BaseFormatter):
    format_type = Unicode("e2b/chart")
    print_method = ObjectName("_repr_e2b_chart_")
    _return_type = (dict, str)

    def __call__(self, value: Any) -> Any:
        if not _is(value, "matplotlib.figure", "Figure"):
            return super().__call__(value)
        try:
            from e2b_charts import chart_figure_to_dict

            return _as_json(chart_figure_to_dict(value), _simple_or_text) or None
        except Exception:  # The picture is still sent.
            return None


class _Json(JSONFormatter):
    def __call__(self, value: Any) -> Any:
        if isinstance(value, list | dict) and (plain := _as_json(value, _simple)) is not None:
            return plain, {"expanded": True}
        return super().__call__(value)
