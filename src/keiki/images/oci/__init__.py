"""OCI images, pulled or imported with skopeo and unpacked with umoci."""

from keiki.images.oci.config import RunConfig
from keiki.images.oci.gateway import Dial
from keiki.images.oci.reference import Reference
from keiki.images.oci.tools import ImageError, require_room
from keiki.images.oci.workspace import Credentials, Tree, Workspace, remove_tree, workspace

__all__ = [
    "Credentials",
    "Dial",
    "ImageError",
    "Reference",
    "RunConfig",
    "Tree",
    "Workspace",
    "remove_tree",
    "require_room",
    "workspace",
]
