"""A listener's OpenAPI document, made from the same table that routes its requests."""

import inspect
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import JsonSchemaMode

from keiki.api.common.dialect import Dialect
from keiki.api.common.routes import PATH_PARAMETER, Access, Route

Schema = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_RATE_HEADERS = {
    name: {"schema": {"type": "integer", "minimum": 0}}
    for name in ("Retry-After", "RateLimit-Limit", "RateLimit-Remaining", "RateLimit-Reset")
}


def describe(dialect: Dialect, routes: Sequence[Route]) -> Schema:
    routes = [route for route in routes if route.documented]
    dialects = [route.dialect or dialect for route in routes]
    errors = {each.error_model: TypeAdapter(each.error_model) for each in dialects}
    uses = [use for route in routes for use in _uses(route)]
    uses += [(error, "serialization") for error in errors.values()]
    generated, definitions = TypeAdapter.json_schemas(
        [(id(adapter), mode, adapter) for adapter, mode in uses], ref_template=_SCHEMAS + "{model}"
    )
    schemas = {key: schema for (key, _), schema in generated.items()}
    components = definitions.get("$defs", {})
    paths: dict[str, Schema] = {}
    names: set[str] = set()
    for route, own in zip(routes, dialects, strict=True):
        # One handler may serve several routes, such as a path and its /v2 form.
        name = route.handler.__name__
        while name in names:
            name += "_"
        names.add(name)
        operation = {
            "operationId": name,
            "description": inspect.getdoc(route.handler) or "",
            "parameters": list(_parameters(route, schemas, components)),
            "responses": _responses(route, schemas, schemas[id(errors[own.error_model])]),
            "security": [{scheme: []} for scheme in own.security_schemes],
        }
        if route.body is not None:
            schema = schemas[id(route.body)]
            required = bool(_resolve(schema, components).get("required"))
            operation["requestBody"] = {"required": required, **_json_content(schema)}
        elif route.consumes is not None:
            operation["requestBody"] = {"required": True, **_raw_content(route.consumes)}
        if route.verb is Access.PUBLIC and route.dialect is None:
            operation["security"] = []
        if not isinstance(route.verb, Access):
            operation["x-policy-verb"] = route.verb.value
        paths.setdefault(PATH_PARAMETER.sub(r"{\1}", route.path), {})[route.method.lower()] = (
            operation
        )
    schemes = {name: how for each in dialects for name, how in each.security_schemes.items()}
    return {
        "openapi": "3.1.0",
        "info": {"title": dialect.title, "version": dialect.version},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": schemes},
    }


def _uses(route: Route) -> Iterator[tuple[TypeAdapter[Any], JsonSchemaMode]]:
    for adapter in (*route.parameters.values(), route.query, route.body):
        if adapter is not None:
            yield adapter, "validation"
    if route.reply is not None:
        yield route.reply, "serialization"


def _parameters(route: Route, schemas: dict[int, Schema], components: Schema) -> Iterator[Schema]:
    for name, adapter in route.parameters.items():
        yield {"name": name, "in": "path", "required": True, "schema": schemas[id(adapter)]}
    if route.query is not None:
        model = _resolve(schemas[id(route.query)], components)
        for name, schema in model["properties"].items():
            required = name in model.get("required", ())
            yield {
                "name": name,
                "in": "query",
                "required": required,
                "explode": False,
                "schema": _without_null(schema),
            }


def _responses(route: Route, schemas: dict[int, Schema], error: Schema) -> Schema:
    success = {}
    if route.reply is not None:
        success = _json_content(schemas[id(route.reply)])
    if route.produces is not None:
        success = {"content": success.get("content", {}) | _raw_content(route.produces)["content"]}
    responses = dict.fromkeys(route.statuses, success)
    for status in sorted({400, 401, 403, 429, 500, *route.errors}):
        responses[status] = _json_content(error)
    responses[429]["headers"] = _RATE_HEADERS
    return {
        str(status): {"description": HTTPStatus(status).phrase, **response}
        for status, response in responses.items()
    }


def _resolve(schema: Schema, components: dict[str, Schema]) -> Schema:
    return components[schema["$ref"].removeprefix(_SCHEMAS)] if "$ref" in schema else schema


def _without_null(schema: Schema) -> Schema:
    """A query can leave a parameter out, but has no way to spell null."""
    plain = {key: value for key, value in schema.items() if value is not None}
    if "anyOf" in plain:
        plain["anyOf"] = [option for option in plain["anyOf"] if option != {"type": "null"}]
        if len(plain["anyOf"]) == 1:
            plain.update(plain.pop("anyOf")[0])
    return plain


def _json_content(schema: Schema) -> Schema:
    return {"content": {"application/json": {"schema": schema}}}


def _raw_content(media_type: str) -> Schema:
    return {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}
