"""Lets a method be called on the class, with an ID in place of a handle, as the SDK's can."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, overload

from e2b import ConnectionConfig
from e2b.connection_config import ApiParams
from e2b.envd.versions import ENVD_DEBUG_FALLBACK
from e2b.sandbox.main import SandboxBase

P = ParamSpec("P")
R = TypeVar("R")


class by_id(Generic[P, R]):
    """The method may use only `sandbox_id` and `connection_config`."""

    def __init__(self, method: Callable[Concatenate[Any, P], R]) -> None:
        self._method: Callable[..., R] = method

    @overload
    def __get__(self, handle: None, owner: type[SandboxBase]) -> Callable[..., R]: ...

    @overload
    def __get__(self, handle: SandboxBase, owner: type[SandboxBase]) -> Callable[P, R]: ...

    def __get__(self, handle: SandboxBase | None, owner: type[SandboxBase]) -> Callable[..., R]:
        if handle is not None:
            return functools.update_wrapper(functools.partial(self._method, handle), self._method)

        @functools.wraps(self._method)
        def on_class(sandbox_id: object = None, *arguments: Any, **options: Any) -> R:
            if isinstance(sandbox_id, SandboxBase):
                return self._method(sandbox_id, *arguments, **options)
            # `connect` would resume a paused sandbox, and a full handle is not needed.
            logger = options.pop("logger", None)
            given = {name: options[name] for name in options.keys() & ApiParams.__annotations__}
            config = ConnectionConfig(logger=logger, **owner._resolve_api_params(**given))
            bare = object.__new__(owner)
            name = str(sandbox_id or "")
            SandboxBase.__init__(bare, name, ENVD_DEBUG_FALLBACK, None, None, config)
            return self._method(bare, *arguments, **options)

        return on_class
