"""Carries HTTP and WebSockets from E2B's listener to servers in sandboxes."""

from keiki.api.ingress.addressing import ENVD_PORT, is_for_guest, named_sandbox
from keiki.api.ingress.front import install

__all__ = ["ENVD_PORT", "install", "is_for_guest", "named_sandbox"]
