"""Generated requests get no 500, and no reply that the listener's document does not describe."""

import re
import time
from contextlib import suppress

import pytest
import schemathesis
from e2b import Sandbox, SandboxNotFoundException
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.core.failures import FailureGroup
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from keiki.core.access import Access
from tests.e2b.support import STREAM, address, unframed

ENVELOPE_CHECKS = [status_code_conformance, content_type_conformance, response_headers_conformance]
# A generated name must never become a host that the server contacts.
CALLS_OUT = re.compile(r"(POST|PATCH|PUT) .*(/builds/\{\w+\}|/images|/webhooks(/\{\w+\})?)")
REMOTE_FIELDS = {"image", "egressProxy", "dnsServers"}

schemathesis.serializer.alias("application/x-tar", "application/octet-stream")


class Team:
    """Keeps what the requests make away from other tests, and one sandbox there to aim at."""

    def __init__(self, server, name):
        with Access.open(server.data_dir) as access:
            access.create_team(name)
            access.change_team(name, max_sandboxes=4)
            _, self.key = access.create_key(name)
        self.sandbox = Sandbox.create(api_key=self.key)

    def clear(self, spared=None):
        for info in Sandbox.list(api_key=self.key).next_items():
            if info.sandbox_id != spared:
                Sandbox.kill(info.sandbox_id, api_key=self.key)
        for snapshot in Sandbox.list_snapshots(api_key=self.key).next_items():
            Sandbox.delete_snapshot(snapshot.snapshot_id, api_key=self.key)

    def reset(self):
        with suppress(SandboxNotFoundException):
            self.clear(spared=self.sandbox.sandbox_id)
            if self.sandbox.get_info().end_at.timestamp() > time.time() + 60:
                self.sandbox.connect()
                return
        self.clear()
        self.sandbox = Sandbox.create(api_key=self.key)

    def aim(self, case):
        """Generated names match nothing, so most requests would end at a 404."""
        sandbox_id = self.sandbox.sandbox_id
        if "sandboxID" in case.path_parameters:
            case.path_parameters["sandboxID"] = sandbox_id
        elif case.path.startswith("/sandboxes/{id}"):
            case.path_parameters["id"] = f"sbx_{sandbox_id}"
        elif case.path.startswith("/snapshots/{id}"):
            snapshot_id = self.sandbox.create_snapshot().snapshot_id.partition(":")[0]
            case.path_parameters["id"] = f"snap_{snapshot_id}"
        elif isinstance(case.body, dict) and "templateID" in case.body:
            case.body["templateID"] = "base"


@pytest.mark.parametrize("listener", ["e2b", "crucible"])
@pytest.mark.parametrize(
    "examples", [6, pytest.param(150, marks=[pytest.mark.heavy, pytest.mark.timeout(3600)])]
)
def test_every_reply_is_in_the_document(server, listener, examples):
    url = server.url if listener == "e2b" else server.crucible_url
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 20
    team = Team(server, f"fuzz-{listener}-{examples}")
    faults, succeeded = [], set()
    try:
        for operation in operations:
            if not CALLS_OUT.fullmatch(operation.label):
                faults += fuzz(operation, team, examples, succeeded)
                if operation.method.upper() != "GET" and "/sandboxes" in operation.path:
                    team.reset()
    finally:
        team.clear()
    assert not faults, "\n\n".join(faults)
    assert len(succeeded) > 10, "the requests hardly get past the checks"


def without_remotes(value):
    if not isinstance(value, dict):
        return value
    return {key: without_remotes(item) for key, item in value.items() if key not in REMOTE_FIELDS}


def fuzz(operation, team, examples, succeeded):
    """The operation's first fault, if any. It joins `succeeded` if a request is accepted."""
    headers = {"Authorization": f"Bearer {team.key}", "X-API-Key": team.key}
    headers |= address(team.sandbox)
    modes = [operation.as_strategy(generation_mode=mode) for mode in GenerationMode]

    @settings(
        max_examples=examples, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    @given(st.one_of(modes), st.booleans())
    def run(case, stray):
        case.body = without_remotes(case.body)
        if not stray:
            with suppress(SandboxNotFoundException):
                team.aim(case)
        reply = case.call(headers=headers)
        assert reply.status_code != 500, case.as_curl_command()
        if reply.status_code < 300:
            succeeded.add(operation.label)
        checks = [*ENVELOPE_CHECKS, response_schema_conformance]
        if reply.headers.get("content-type") == list(STREAM.values()):
            unframed(reply.content)  # Its media type ends in +json, but it is framed.
            checks = ENVELOPE_CHECKS
        case.validate_response(reply, checks=checks)

    try:
        run()
    except (AssertionError, FailureGroup) as fault:
        return [f"{operation.label}: {fault}"]
    return []
