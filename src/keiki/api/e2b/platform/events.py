"""Lifecycle events, and the webhooks that receive them."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from keiki.api.common import Call, RouteTable
from keiki.api.e2b.platform.requests import Input, SandboxId
from keiki.api.e2b.wire import moment
from keiki.core import Operation
from keiki.core.events.event import Kind, SandboxEvent
from keiki.core.events.webhook import Delivery, Webhook

routes = RouteTable()

_WEBHOOKS = "/events/webhooks"
_WEBHOOK = "/events/webhooks/{webhookID}"

Name = Annotated[str, Field(min_length=1, max_length=256)]
Url = Annotated[str, Field(min_length=1, max_length=4096)]
Kinds = Annotated[list[Kind], Field(min_length=1, max_length=64)]
SignatureSecret = Annotated[str, Field(min_length=1, max_length=4096)]


class EventQuery(Input):
    offset: int = Field(0, ge=0, lt=2**31)
    limit: int = Field(10, ge=1, le=100)
    order_asc: bool = False
    types: Annotated[tuple[Kind, ...], BeforeValidator(lambda text: text.split(","))] = ()


class DeliveryQuery(Input):
    limit: int = Field(25, ge=1, le=100)
    cursor: int | None = Field(None, ge=0, lt=2**63)


class NewWebhook(Input):
    name: Name
    url: Url
    events: Kinds
    signature_secret: SignatureSecret
    enabled: bool = True


class WebhookChange(Input):
    name: Name | None = None
    url: Url | None = None
    events: Kinds | None = None
    signature_secret: SignatureSecret | None = None
    enabled: bool | None = None


class EventView(TypedDict):
    id: str
    version: str
    type: Kind
    timestamp: datetime
    eventCategory: str
    eventLabel: str
    eventData: dict[str, Any]
    sandboxId: str
    sandboxExecutionId: str
    sandboxTemplateId: str
    sandboxBuildId: str
    sandboxTeamId: str


class WebhookView(TypedDict):
    id: str
    teamId: str
    name: str
    createdAt: datetime
    enabled: bool
    url: str
    events: list[Kind]


class AttemptView(TypedDict):
    id: str
    timestamp: datetime
    status: Literal["success", "failed"]
    durationMs: int
    responseHttpStatusCode: int | None
    errorMessage: str | None


class DeliveryView(TypedDict):
    eventId: str
    eventType: Kind
    sandboxId: str
    attempts: list[AttemptView]
    nextAttemptAt: datetime | None


class DeliveryPage(TypedDict):
    data: list[DeliveryView]
    nextCursor: str | None


@routes.add("GET", "/events/sandboxes", verb=Operation.READ)
async def list_events(call: Call, query: EventQuery) -> list[EventView]:
    """The team's lifecycle events, newest first."""
    return await _events(call, None, query)


@routes.add("GET", "/events/sandboxes/{sandboxID}", verb=Operation.READ)
async def list_sandbox_events(
    call: Call, sandbox_id: SandboxId, query: EventQuery
) -> list[EventView]:
    """One sandbox's lifecycle events, newest first. They outlive it."""
    return await _events(call, sandbox_id, query)


@routes.add("POST", _WEBHOOKS, verb=Operation.CREATE, status=201)
async def create_webhook(call: Call, body: NewWebhook) -> WebhookView:
    """Have events posted to a URL, signed with `signatureSecret`."""
    webhook = await call.core.webhooks.create(
        call.caller,
        name=body.name,
        url=body.url,
        kinds=body.events,
        secret=body.signature_secret,
        enabled=body.enabled,
    )
    return _webhook(webhook)


@routes.add("GET", _WEBHOOKS, verb=Operation.READ)
async def list_webhooks(call: Call) -> list[WebhookView]:
    """The team's webhooks, oldest first."""
    return list(map(_webhook, call.core.webhooks.all(call.caller)))


@routes.add("GET", _WEBHOOK, verb=Operation.READ, errors=(404,))
async def get_webhook(call: Call, webhook_id: str) -> WebhookView:
    """A webhook, without its secret."""
    return _webhook(call.core.webhooks.get(call.caller, webhook_id))


@routes.add("PATCH", _WEBHOOK, verb=Operation.CREATE, errors=(404,))
async def update_webhook(call: Call, webhook_id: str, body: WebhookChange) -> WebhookView:
    """Change the fields that are given."""
    webhook = await call.core.webhooks.update(
        call.caller,
        webhook_id,
        name=body.name,
        url=body.url,
        kinds=body.events,
        secret=body.signature_secret,
        enabled=body.enabled,
    )
    return _webhook(webhook)


@routes.add("DELETE", _WEBHOOK, verb=Operation.DELETE, errors=(404,))
async def delete_webhook(call: Call, webhook_id: str) -> None:
    """Delete a webhook, with the deliveries that it is still owed."""
    await call.core.webhooks.delete(call.caller, webhook_id)


@routes.add("GET", f"{_WEBHOOK}/deliveries", verb=Operation.READ, errors=(404,))
async def list_deliveries(call: Call, webhook_id: str, query: DeliveryQuery) -> DeliveryPage:
    """Each event for this webhook with its attempts, newest first."""
    page = await call.core.webhooks.deliveries(
        call.caller, webhook_id, limit=query.limit, before=query.cursor
    )
    return {"data": list(map(_delivery, page.items)), "nextCursor": page.next_token}


async def _events(call: Call, sandbox_id: str | None, query: EventQuery) -> list[EventView]:
    events = await call.core.events.read(
        call.caller,
        sandbox_id,
        query.types,
        newest_first=not query.order_asc,
        offset=query.offset,
        limit=query.limit,
    )
    return list(map(_event, events))


def _event(event: SandboxEvent) -> EventView:
    return {
        "id": event.id,
        "version": event.version,
        "type": event.type,
        "timestamp": event.timestamp,
        "eventCategory": event.event_category,
        "eventLabel": event.event_label,
        "eventData": event.event_data,
        "sandboxId": event.sandbox_id,
        "sandboxExecutionId": event.sandbox_execution_id,
        "sandboxTemplateId": event.sandbox_template_id,
        "sandboxBuildId": event.sandbox_build_id,
        "sandboxTeamId": event.sandbox_team_id,
    }


def _webhook(webhook: Webhook) -> WebhookView:
    return {
        "id": webhook.id,
        "teamId": webhook.team_id,
        "name": webhook.name,
        "createdAt": moment(webhook.created_at),
        "enabled": webhook.enabled,
        "url": webhook.url,
        "events": list(webhook.kinds),
    }


def _delivery(delivery: Delivery) -> DeliveryView:
    return {
        "eventId": delivery.event.id,
        "eventType": delivery.event.type,
        "sandboxId": delivery.event.sandbox_id,
        "attempts": [
            {
                "id": attempt.id,
                "timestamp": moment(attempt.time),
                "status": "failed" if attempt.error else "success",
                "durationMs": attempt.milliseconds,
                "responseHttpStatusCode": attempt.status,
                "errorMessage": attempt.error,
            }
            for attempt in delivery.attempts
        ],
        "nextAttemptAt": None if delivery.due_at is None else moment(delivery.due_at),
    }
