"""The server's log: one record a line on standard error, for people or as JSON."""

import json
import logging
from datetime import UTC, datetime

from keiki.api.common.request_log import REQUEST_ID


def configure(level: str, style: str) -> None:
    handler = logging.StreamHandler()
    text = "%(asctime)s %(levelname)s %(name)s: %(message)s"
    handler.setFormatter(_Json() if style == "json" else _Text(text))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("keiki").setLevel(level.upper())


def _fields(record: logging.LogRecord) -> dict[str, object]:
    fields: dict[str, object] = getattr(record, "fields", {})
    return fields | {"request_id": known} if (known := REQUEST_ID.get()) else fields


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        pairs = (f" {name}={json.dumps(value)}" for name, value in _fields(record).items())
        # A guest's words may be in the message, and must not pass for a line of their own.
        return super().formatMessage(record).replace("\n", "\\n") + "".join(pairs)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
