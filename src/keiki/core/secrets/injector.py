"""Applies a sandbox's header rules to its requests, with the secrets filled in."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from keiki.core.instance import Instance
from keiki.core.secrets import placeholders
from keiki.core.secrets.keeper import Secrets
from keiki.core.settings import Settings
from keiki.network.proxy import Flow

if TYPE_CHECKING:
    from keiki.network.interceptor import Headers, HeaderSetter


class Injector:
    def __init__(
        self,
        secrets: Secrets,
        instances: Mapping[str, Instance],
        settings: Settings,
        data_dir: Path,
    ) -> None:
        self._secrets = secrets
        self._instances = instances
        self._settings = settings
        self._authority_file = data_dir / "egress-authority.pem"

    def certificate(self) -> str:
        return self._setter.authority.certificate

    async def serve(self, flow: Flow) -> None:
        await self._setter.serve(flow)

    @cached_property
    def _setter(self) -> "HeaderSetter":
        from keiki.network.interceptor import HeaderSetter  # Only a server with rules pays for it.

        trusted = self._settings.trusted_certificates
        return HeaderSetter(self._authority_file, trusted, self._rewrite)

    def _rewrite(self, flow: Flow, sent: "Headers") -> tuple["Headers", list[bytes]]:
        team_id = self._instances[flow.sandbox_id].sandbox.team_id
        values = {
            placeholder: self._secrets.reveal(team_id, placeholder)
            for placeholder in placeholders.found_in(flow.rules)
        }
        ruled = {
            name.lower().encode(): (name.encode(), text.strip(" \t"))
            for rule in flow.rules
            for name, text in rule.headers
        }
        presented = {(name.lower(), text) for name, text in sent}
        headers = [(name, text) for name, text in sent if name.lower() not in ruled]
        for key, (name, text) in ruled.items():
            if not placeholders.is_randomized(text) or (key, text.encode()) in presented:
                filled = placeholders.PLACEHOLDER.sub(lambda found: values[found[0]], text)
                headers.append((name, filled.encode()))
        return headers, [value.encode() for value in values.values()]
