"""A lifecycle event. Its fields are those of E2B's webhook payload."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from pydantic import TypeAdapter

from keiki.core.sandbox import Sandbox

RETENTION_DAYS = 7


class Kind(StrEnum):
    CREATED = "sandbox.lifecycle.created"
    UPDATED = "sandbox.lifecycle.updated"
    CHECKPOINTED = "sandbox.lifecycle.checkpointed"
    PAUSED = "sandbox.lifecycle.paused"
    RESUMED = "sandbox.lifecycle.resumed"
    KILLED = "sandbox.lifecycle.killed"


_LABELS = dict(
    zip(Kind, ("create", "update", "checkpoint", "pause", "resume", "kill"), strict=True)
)


@dataclass(frozen=True, kw_only=True)
class SandboxEvent:
    id: str
    version: str = "v2"
    type: Kind
    timestamp: datetime
    event_category: str = "lifecycle"
    event_label: str
    event_data: dict[str, Any]
    sandbox_id: str
    sandbox_execution_id: str
    """Changes at each resume."""
    sandbox_template_id: str
    sandbox_build_id: str = ""
    sandbox_team_id: str
    events_ttl_days: int = RETENTION_DAYS


EVENT_JSON = TypeAdapter(SandboxEvent)


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def event_of(sandbox: Sandbox, kind: Kind, now: float, details: Mapping[str, Any]) -> SandboxEvent:
    data = {
        "sandbox_metadata": sandbox.metadata,
        "lineage": {
            "parent_sandbox_id": sandbox.parent_id,
            "snapshot_id": sandbox.source_snapshot_id,
            "index": sandbox.index,
            "generation": sandbox.generation,
        },
        **details,
    }
    return SandboxEvent(
        id=str(uuid.uuid4()),
        type=kind,
        timestamp=moment(now),
        event_label=_LABELS[kind],
        event_data=data,
        sandbox_id=sandbox.id,
        sandbox_execution_id=str(
            uuid.uuid5(uuid.NAMESPACE_OID, f"{sandbox.id} {sandbox.started_at}")
        ),
        sandbox_template_id=sandbox.template_id,
        sandbox_team_id=sandbox.team_id,
    )


def execution_of(sandbox: Sandbox, now: float) -> dict[str, Any]:
    """The run that ends now."""
    return {
        "started_at": moment(sandbox.started_at),
        "vcpu_count": sandbox.resources.cpus,
        "memory_mb": sandbox.resources.memory_mib,
        "execution_time": int((now - sandbox.started_at) * 1000),
    }
