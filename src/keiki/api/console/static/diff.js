// The files that changed. A file's patch is fetched when it is opened.

import { choice, snapshotsFor } from "./actions.js";
import { call, chunks, route, send } from "./api.js";
import { element, visible } from "./dom.js";

const MAX_FILES = 500;
const OPENED_AT_ONCE = 3;
const MAX_CHARACTERS = 500_000;
const MAX_LINES = 3000;
const KINDS = { "+": "plus", "-": "minus", "@": "hunk" };

/** These carry over from one sandbox to the next, which is how siblings are compared. */
const wanted = { path: "/", exclude: "__pycache__" };

export function showDiff(panel, node, { signal, tree }) {
  const field = (name, text) => element("label", {}, text, element("input", { name, value: wanted[name] }));
  const relatives = [...tree.nodes.values()].filter((each) =>
    each.kind === "sandbox" && each.id !== node.id && (each.id === node.parentID || each.parentID === node.parentID));
  const group = (label, nodes) => nodes.length > 0 && element("optgroup", { label }, ...nodes.map(choice));
  const against = element("select", { name: "against", ariaLabel: "Against", onchange: () => form.requestSubmit() },
    element("option", { value: "" }, node.parentID ? "Since the fork" : "Since the start"),
    group("Against a snapshot", snapshotsFor(node, tree)),
    group("Against a sandbox", relatives));
  const form = element("form.toolbar", {}, against, field("path", "in"), field("exclude", "except"), element("button", {}, "Compare"));
  panel.append(form, element("div"));
  form.onsubmit = (event) => {
    event.preventDefault();
    const query = Object.fromEntries(new FormData(form));
    Object.assign(wanted, { path: query.path, exclude: query.exclude });
    const list = element("div.changes");
    panel.lastChild.replaceWith(list);
    listChanges(list, route`/sandboxes/${node.id}/diff`, query, signal);
  };
  form.requestSubmit();
}

async function listChanges(list, path, query, signal) {
  list.append(element("p.empty", {}, "Comparing…"));
  try {
    const changes = await call("GET", path, { query, signal });
    const files = changes.slice(0, MAX_FILES).map((change, index) => {
      const file = element("details", { open: index < OPENED_AT_ONCE },
        element("summary", {}, element(`b.${change.kind}`, {}, change.kind), element("bdi", {}, visible(change.path))));
      const only = { against: query.against, path: change.path, format: "patch" };
      file.addEventListener("toggle", async () => file.append(await patch(path, only, signal)), { once: true });
      return file;
    });
    const more = changes.length - files.length;
    list.replaceChildren(...files);
    if (more || !files.length) list.append(element("p.empty", {}, more ? `And ${more} more. Narrow the path.` : "No changes."));
  } catch (error) {
    list.replaceChildren(element("p.empty.error", {}, error.message));
  }
}

async function patch(path, query, signal) {
  const decoder = new TextDecoder();
  let text = "";
  try {
    for await (const chunk of chunks(await send("GET", path, { query, signal }))) {
      if ((text += decoder.decode(chunk, { stream: true })).length > MAX_CHARACTERS) break;
    }
  } catch (error) {
    return element("p.note.error", {}, error.message);
  }
  const start = text.indexOf("\n@@ ");
  if (start < 0) return element("p.note", {}, text.includes("\nGIT binary patch") ? "Binary content." : "No lines changed.");
  const lines = text.slice(start + 1, MAX_CHARACTERS).replace(/\n$/, "").split(/\r?\n/);
  const cut = lines.length > MAX_LINES || text.length > MAX_CHARACTERS;
  return element("pre.patch", {},
    ...lines.slice(0, MAX_LINES).map((line) => element(`div.${KINDS[line[0]] ?? "same"}`, {}, visible(line))),
    cut && element("div.hunk", {}, "The rest is left out. `keiki diff --patch` prints it all."));
}
