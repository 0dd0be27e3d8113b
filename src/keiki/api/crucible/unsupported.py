"""The parts of crucible's API that this server lacks. Each answers 501 and says so."""

from keiki.api.common import Access, Call, RouteTable, StatusError

routes = RouteTable()


def not_yet(feature: str) -> StatusError:
    return StatusError(501, f"Keiki does not support {feature} yet")


def out_of_scope(feature: str) -> StatusError:
    return StatusError(501, f"Keiki does not support {feature}, which it leaves out of scope")


def _refuse(path: str, error: StatusError) -> None:
    @routes.add("*", path, verb=Access.ANY_KEY, documented=False)
    async def refuse(call: Call, rest: str) -> None:
        raise StatusError(error.status, error.message)


_BENEATH = "{rest:(?:/.*)?}"

for _root in ("/apps", "/usage", "/events", "/secrets"):
    _refuse(_root + _BENEATH, out_of_scope("crucible's apps"))
for _root in ("/backups", "/admin/backup"):
    _refuse(_root + _BENEATH, out_of_scope("backups"))
_refuse("/sandboxes/{rest}/capture", out_of_scope("packet capture"))
_refuse("/volumes/{rest:[^/]+/(?:backups|restore)}", out_of_scope("backups"))
_refuse(
    "/volumes/{rest:(?:[^/]+/)?rewrap|[^/]+/shred|keys/reload}", out_of_scope("volume encryption")
)
_refuse("/registry/credentials" + _BENEATH, not_yet("stored registry credentials"))
