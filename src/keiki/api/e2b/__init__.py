"""E2B's dialect: the platform API and envd, on one origin."""

from keiki.api.e2b.app import make_app

__all__ = ["make_app"]
