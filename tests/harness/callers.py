"""Callers other than a server's first key."""

import uuid

import httpx

from keiki.core import Policy
from keiki.core.access import Access


def new_key(server, *, own_team=False, **policy):
    with Access.open(server.data_dir) as access:
        team = access.create_team(f"t{uuid.uuid4().hex[:12]}").name if own_team else "default"
        return access.create_key(team=team, policy=Policy(**policy) if policy else None)[1]


def api_of(server, key):
    return httpx.Client(base_url=server.url, headers={"X-API-Key": key}, timeout=120, verify=False)
