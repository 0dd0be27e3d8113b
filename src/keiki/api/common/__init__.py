"""The plumbing that both dialects share."""

from keiki.api.common.body import body_chunks, content_encoding
from keiki.api.common.dialect import Dialect, bearer_token, json_response
from keiki.api.common.guard import refuse_foreign
from keiki.api.common.inputs import MAX_JSON_BYTES, parse_json, parse_text, read_json
from keiki.api.common.listener import CORE, make_listener
from keiki.api.common.problems import Problem, StatusError, problem_of
from keiki.api.common.routes import Access, Call, Reply, RouteTable
from keiki.api.common.runner import Runner
from keiki.api.common.scatter import Parts, write_parts

__all__ = [
    "CORE",
    "MAX_JSON_BYTES",
    "Access",
    "Call",
    "Dialect",
    "Parts",
    "Problem",
    "Reply",
    "RouteTable",
    "Runner",
    "StatusError",
    "bearer_token",
    "body_chunks",
    "content_encoding",
    "json_response",
    "make_listener",
    "parse_json",
    "parse_text",
    "problem_of",
    "read_json",
    "refuse_foreign",
    "write_parts",
]
