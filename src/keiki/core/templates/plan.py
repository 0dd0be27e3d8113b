"""Turns a recipe's steps into actions. An action and the layer beneath it make a cache key."""

import posixpath
import re
from dataclasses import dataclass, replace
from itertools import takewhile

from keiki.core import limits
from keiki.core.templates.records import Context, Recipe, Step
from keiki.core.templates.variables import expand
from keiki.errors import InvalidError
from keiki.guest.identity import DEFAULT_PATH
from keiki.images.oci import Reference
from keiki.images.runtime import guest_program

MAX_STEPS = 200

_ARGUMENT_COUNTS = {"COPY": (2, 4), "RUN": (1, 2), "WORKDIR": (1, 1), "USER": (1, 2)}
_SYNONYMS = {"ADD": "COPY", "ARG": "ENV"}
_FILES_HASH = re.compile(r"[A-Za-z0-9_-]{1,128}")


@dataclass(frozen=True)
class Action:
    """A program that a sandbox runs to change its files."""

    argv: tuple[str, ...]
    context: Context
    upload: str | None = None
    """The hash of the files that it reads on stdin."""


def shell(command: str, context: Context) -> Action:
    return Action(("/bin/bash", "-l", "-c", command), context)


def built_in(*arguments: str, upload: str | None = None, path: str = DEFAULT_PATH) -> Action:
    argv, env = guest_program("build_steps")
    return Action((*argv, *arguments), Context("root", "/", {**env, "PATH": path}), upload)


def check_files_hash(text: str | None) -> None:
    if not _FILES_HASH.fullmatch(text or ""):
        raise InvalidError("A hash of files takes 1 to 128 letters, digits, '-' and '_'")


def checked_recipe(recipe: Recipe) -> Recipe:
    """The recipe in canonical form."""
    if bool(recipe.from_image) == bool(recipe.from_template):
        raise InvalidError("A build starts from either an image or a template")
    limits.check_range("the number of steps", len(recipe.steps), 0, MAX_STEPS)
    steps = []
    for number, step in enumerate(recipe.steps, 1):
        try:
            steps.append(_checked_step(step))
        except InvalidError as error:
            raise InvalidError(f"Step {number}: {error.message}") from None
    image = recipe.from_image and _image_name(recipe.from_image, steps)
    return replace(recipe, from_image=image, steps=tuple(steps))


def _image_name(text: str, steps: list[Step]) -> str:
    """Clients leave `FROM python:$V` as it is, and send the ARGs above it as the first ENVs."""
    if "$" in text:
        context = Context("root")
        for step in takewhile(lambda step: step.kind not in ("RUN", "COPY"), steps):
            if step.kind == "ENV":  # An ARG that is declared again comes with an empty value.
                env = resolve(step, context)[1].env
                context = replace(context, env={**env, **context.env})
        text = expand(text, context.env)
    Reference.parse(text)
    return text


def _checked_step(step: Step) -> Step:
    kind, arguments = _SYNONYMS.get(step.kind.upper(), step.kind.upper()), step.arguments
    if kind == "ENV":
        if not arguments or len(arguments) % 2:
            raise InvalidError("ENV takes names and values in pairs")
        limits.check_env(dict(zip(arguments[::2], arguments[1::2], strict=True)))
    elif kind in _ARGUMENT_COUNTS:
        fewest, most = _ARGUMENT_COUNTS[kind]
        limits.check_range(f"the number of {kind}'s arguments", len(arguments), fewest, most)
        for argument in arguments:
            size = len(argument.encode())
            limits.check_range("an argument's size in bytes", size, 0, limits.MAX_ENV_ENTRY_BYTES)
        if not all(arguments[:fewest]):
            raise InvalidError(f"{kind} has an empty argument")
        arguments += ("",) * (most - len(arguments))
    else:
        raise InvalidError(f"{step.kind[:50]!r} is not COPY, RUN, ENV, WORKDIR or USER")
    if kind == "COPY":
        check_files_hash(step.files_hash)
        if not re.fullmatch(r"(0?[0-7]{3,4})?", arguments[3]):
            raise InvalidError(
                f"COPY's mode must be octal, such as 0755, not {arguments[3][:50]!r}"
            )
    return replace(step, kind=kind, arguments=arguments)


def resolve(step: Step, context: Context) -> tuple[Action | None, Context]:
    """What a checked step does, and the context after it."""
    first, *rest = step.arguments
    account = context.user.partition(":")[0]
    home = "/root" if account in ("root", "0") else f"/home/{account}"
    env = {"PATH": DEFAULT_PATH, "HOME": home, **context.env}
    match step.kind:
        case "RUN":
            return shell(first, replace(context, user=rest[0] or context.user)), context
        case "COPY":
            destination, owner, mode = expand(rest[0], env), expand(rest[1], env), rest[2]
            arguments = (first, destination, context.workdir or "", context.user, owner, mode)
            return built_in("copy", *arguments, upload=step.files_hash), context
        case "WORKDIR":
            path = posixpath.normpath(posixpath.join(context.workdir or "/", expand(first, env)))
            return built_in("make_workdir", path, context.user), replace(context, workdir=path)
        case "USER":
            user = expand(first, env) or "root"
            action = None if user == "root" else built_in("add_user", user)
            return action, replace(context, user=user)
    merged = dict(context.env)
    for name, value in zip(step.arguments[::2], step.arguments[1::2], strict=True):
        merged[name] = expand(value, env)
        limits.check_env({name: merged[name]})
    limits.check_env(merged)
    return None, replace(context, env=merged)
