// A sandbox's recent events and output, followed as they come.

import { call, route } from "./api.js";
import { element, rest, visible } from "./dom.js";

const POLL_MILLISECONDS = 1000;
const STYLE_OR_TITLE = /\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]{0,512}(?:\x07|\x1b\\)/g;

export async function showLogs(panel, node, { signal }) {
  for (let shown; !signal.aborted; await rest(POLL_MILLISECONDS)) {
    try {
      const { logs } = await call("GET", route`/v2/sandboxes/${node.id}/logs`, { query: { direction: "backward" }, signal });
      if (shown !== undefined && shown === logs[0]?.timestamp) continue;
      shown = logs[0]?.timestamp;
      const following = panel.scrollHeight - panel.scrollTop - panel.clientHeight < 30;
      panel.replaceChildren(...entries(logs.reverse()));
      if (following) panel.scrollTop = panel.scrollHeight;
    } catch (error) {
      shown = undefined;
      panel.replaceChildren(element("p.empty.error", {}, error.message));
    }
  }
}

/** Output comes in pieces that are not lines, so neighbours of one stream are joined. */
function entries(logs) {
  const joined = [];
  for (const { timestamp, message, fields: { stream } } of logs) {
    if (stream !== "event" && joined.at(-1)?.stream === stream) joined.at(-1).message += message;
    else joined.push({ timestamp, message, stream });
  }
  return joined.map(({ timestamp, message, stream }) => element("div.entry", {},
    element("time.faint", {}, new Date(timestamp).toLocaleTimeString("en-GB")),
    element(`pre.${stream}`, {}, visible(message.replace(STYLE_OR_TITLE, "").replace(/\r+\n?/g, "\n")))));
}
