"""Generated requests get no 500, and no reply that the served document does not describe."""

import os

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.e2b.support import address

EXAMPLES = int(os.environ.get("KEIKI_FUZZ_EXAMPLES", "8"))
"""For each operation and each of valid and invalid input."""
CHECKS = [
    status_code_conformance,
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
]


def test_every_reply_is_in_the_document(server, sandbox):
    schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    headers = {"X-API-Key": server.key, **address(sandbox)}
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) > 40

    for operation in operations:
        fuzz(operation, sandbox, headers)
        if operation.path.endswith("/pause"):
            sandbox.connect()
    assert sandbox.is_running()


def fuzz(operation, sandbox, headers):
    # These would end the sandbox that the others need, or start hundreds more.
    spared = operation.method.upper() == "DELETE" or operation.path.endswith(("timeout", "fork"))
    modes = [operation.as_strategy(generation_mode=mode) for mode in GenerationMode]

    @settings(
        max_examples=2 * EXAMPLES, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    @given(st.one_of(modes), st.booleans())
    def run(case, aim):
        if aim and not spared and "sandboxID" in case.path_parameters:
            case.path_parameters["sandboxID"] = sandbox.sandbox_id
        reply = case.call(headers=headers)
        assert reply.status_code != 500, case.as_curl_command()
        case.validate_response(reply, checks=CHECKS)

    run()
