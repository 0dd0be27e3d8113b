"""Jupyter's messages as the lines that E2B's SDKs read."""

import time
from typing import Any

Event = dict[str, Any]

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}


def error_event(name: str, value: str, traceback: str = "") -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def event_of(message: dict[str, Any]) -> Event | None:
    content = message["content"]
    match kind := message["msg_type"]:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "error":
            return error_event(content["ename"], content["evalue"], "\n".join(content["traceback"]))
        case "execute_result" | "display_data" | "update_display_data":
            data = dict(content["data"])
            result = {name: data.pop(mime) for mime, name in _FORMATS.items() if mime in data}
            # Clients expect a string's result without its quotes.
            text = result.get("text", "")
            if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
                result["text"] = text[1:-1]
            main = kind == "execute_result"
            return {"type": "result", **result, "extra": data, "is_main_result": main}
    return None
