"""The parts of E2B's API that Keiki does not have. Each answers 501 and names the feature."""

from keiki.api.common import Access, Call, RouteTable, StatusError

routes = RouteTable()

_BELOW = "{tail:(?:/.*)?}"


def unsupported(feature: str) -> StatusError:
    return StatusError(501, f"{feature} are not supported by this server")


def _refuse(feature: str, *paths: str) -> None:
    async def refuse(call: Call) -> None:
        raise unsupported(feature)

    async def refuse_below(call: Call, rest: str) -> None:
        raise unsupported(feature)

    for path in paths:
        add = routes.add("*", path, verb=Access.ANY_KEY, documented=False)
        add(refuse_below if "{" in path else refuse)


_refuse("Statistics of webhooks", "/events/webhooks/{webhookID}/stats")
_refuse("Routes for teams and keys", f"/teams{_BELOW}", f"/api-keys{_BELOW}")
