"""One build: its steps in order, each from the cache if it can be, and then the warm snapshot."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from pathlib import Path

from keiki.core.held import Held
from keiki.core.records import DEFAULT_USER
from keiki.core.snapshots import Stored
from keiki.core.templates import plan
from keiki.core.templates.records import Build, Context, Image, Recipe, Stage, Start
from keiki.core.templates.shelf import Shelf
from keiki.core.templates.workshop import Order, StepError, Workshop
from keiki.guest.identity import DEFAULT_PATH

FindUpload = Callable[[str], Awaitable[Path]]
"""Gives the tar with that hash. Not called for a step that is cached."""

_SHOWN = 2000


class Builder:
    def __init__(
        self,
        shelf: Shelf,
        workshop: Workshop,
        team_id: str | None,
        build: Build,
        order: Order,
        recipe: Recipe,
    ) -> None:
        self._shelf = shelf
        self._workshop = workshop
        self._team_id = team_id
        self._build = build
        self._order = order
        self._recipe = recipe
        self._force = recipe.force

    async def from_image(self, image: Image) -> Stage:
        self._build.layers.append(root := image.layers[0])
        env = image.config.env
        path = env.get("PATH", DEFAULT_PATH)
        try:
            action = plan.built_in("install_tools", path=path)
            root = await self._apply("Adding the tools that the SDKs run", root, action, None)
        except StepError:
            # Hosts with no route to a mirror must build too. A failure leaves nothing in the cache.
            self._order.log.say("Going on without them. The next build tries again", "warn")
        action = plan.built_in("provision", DEFAULT_USER, path=path)
        files = await self._apply("Adding the default user", root, action, None)
        return Stage(files, Context(DEFAULT_USER, None, env))

    async def from_snapshot(self, stored: Stored) -> Stage:
        with stored.held.share() as checkpoint:
            files = await self._layer(
                "Taking its files",
                ("files", checkpoint.id),
                lambda: self._workshop.files_of(self._order, stored.held),
            )
        snapshot = stored.snapshot
        return Stage(files, Context(snapshot.user, snapshot.workdir, snapshot.env))

    def from_build(self, stage: Stage) -> Stage:
        self._build.layers.append(stage.files)
        return stage

    async def finish(self, stage: Stage, find_upload: FindUpload, boot_version: str) -> None:
        recipe, order, log = self._recipe, self._order, self._order.log
        for number, step in enumerate(recipe.steps, 1):
            log.step = str(number)
            self._force |= step.force
            # A variable's value may be a secret.
            shown = step.arguments[:: 2 if step.kind == "ENV" else 1]
            title = (
                f"[{number}/{len(recipe.steps)}] {step.kind} {' '.join(shown).strip():.{_SHOWN}}"
            )
            action, context = plan.resolve(step, stage.context)
            stage = replace(stage, context=context)
            if action:
                stage = replace(
                    stage, files=await self._apply(title, stage.files, action, find_upload)
                )
            else:
                log.say(title)
        log.step = "finalize"
        if recipe.start_command or recipe.ready_command:
            start = Start(recipe.start_command, recipe.ready_command, stage.context)
            stage = replace(stage, start=start)
        self._build.warm = await self._layer(
            "Starting the template and taking its snapshot",
            ("warm", stage.files, stage.start, order.resources, order.network, boot_version),
            lambda: self._workshop.warm(order, self._shelf.checkpoint(stage.files), stage.start),
        )
        self._build.stage = stage

    async def _apply(
        self, title: str, files: str, action: plan.Action, find_upload: FindUpload | None
    ) -> str:
        async def make() -> Held:
            stdin = await find_upload(action.upload) if find_upload and action.upload else None
            return await self._workshop.apply(
                self._order, self._shelf.checkpoint(files), action, stdin
            )

        return await self._layer(title, ("step", files, action, self._order.network), make)

    async def _layer(self, title: str, inputs: object, make: Callable[[], Awaitable[Held]]) -> str:
        cached = True

        def announce_and_make() -> Awaitable[Held]:
            nonlocal cached
            cached = False
            self._order.log.say(title)
            return make()

        layer = await self._shelf.layer(
            (self._team_id, inputs), announce_and_make, self._build.layers, force=self._force
        )
        if cached:
            self._order.log.say(f"CACHED {title}")
        return layer
