"""Templates, their builds, and the images that they and sandboxes start from."""

from keiki.core.templates.catalog import build_size
from keiki.core.templates.images import TEMPLATE_PREFIX, ImageNotFoundError, Pull
from keiki.core.templates.interpreter import NAME as INTERPRETER
from keiki.core.templates.library import Library
from keiki.core.templates.records import (
    Build,
    Image,
    Level,
    LogEntry,
    Recipe,
    Status,
    Step,
    Template,
)
from keiki.core.templates.shelf import Shelf
from keiki.core.templates.workshop import Workshop
from keiki.images.oci import Credentials, ImageError

__all__ = [
    "INTERPRETER",
    "TEMPLATE_PREFIX",
    "Build",
    "Credentials",
    "Image",
    "ImageError",
    "ImageNotFoundError",
    "Level",
    "Library",
    "LogEntry",
    "Pull",
    "Recipe",
    "Shelf",
    "Status",
    "Step",
    "Template",
    "Workshop",
    "build_size",
]
