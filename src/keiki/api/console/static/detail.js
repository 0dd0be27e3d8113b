// The pane of the selected node: its facts, its buttons and its tabs.

import { actionsFor } from "./actions.js";
import { showDiff } from "./diff.js";
import { $, element, replaceIfChanged, size, toast, visible } from "./dom.js";
import { showLogs } from "./logs.js";
import { closeTerminals, showTerminal } from "./terminal.js";

const PANELS = { logs: showLogs, diff: showDiff, terminal: showTerminal };
const SETTLE_MILLISECONDS = 150;
const STYLES = { Fork: ".primary", Kill: ".risky", Delete: ".risky" };

export class Detail {
  #tree;
  #refresh;
  #node;
  #tab = "logs";
  #leave = new AbortController();
  #busy = false;

  constructor(tree, refresh) {
    this.#tree = tree;
    this.#refresh = refresh;
    for (const tab of Object.keys(PANELS)) $(`${tab}-tab`).onclick = () => this.#open(tab, true);
  }

  show(node) {
    const changed = node?.id !== this.#node?.id;
    this.#node = node;
    $("selection").hidden = !node;
    $("no-selection").hidden = Boolean(node);
    closeTerminals((id) => !this.#tree.nodes.has(id));
    if (changed) this.#open(this.#tab, false);
    if (!node) return;
    replaceIfChanged($("title"), new Text(node.id));
    $("state").textContent = node.kind === "snapshot" ? "snapshot" : node.state;
    $("state").className = `badge ${node.state}`;
    replaceIfChanged($("facts"), ...facts(node));
    replaceIfChanged($("actions"), ...actionsFor(node, this.#tree).map(([name, action, obstacle]) =>
      element(`button${STYLES[name] ?? ""}`, {
        disabled: this.#busy || Boolean(obstacle),
        title: obstacle || "",
        onclick: () => this.perform(action),
      }, name)));
  }

  async perform(action) {
    this.#setBusy(true);
    try {
      const done = await action(this.#node, this.#tree);
      if (done) {
        toast(done.note);
        await this.#refresh(done.select);
        this.#open(this.#tab, false);
      }
    } catch (error) {
      toast(error.message, true);
    }
    this.#setBusy(false);
  }

  close() {
    closeTerminals(() => true);
  }

  #setBusy(busy) {
    this.#busy = $("app").ariaBusy = busy;
    this.show(this.#node);
  }

  #open(tab, clicked) {
    this.#tab = tab;
    this.#leave.abort();
    const { signal } = this.#leave = new AbortController();
    for (const name of Object.keys(PANELS)) $(`${name}-tab`).ariaSelected = name === tab;
    const panel = element(`div.${tab}`);
    const node = this.#node;
    $("panel").replaceChildren(panel);
    $("tabs").hidden = $("panel").hidden = node?.kind !== "sandbox";
    if ($("panel").hidden) return;
    // Walking through the tree must not send a request for each row that is passed.
    setTimeout(() => {
      if (!signal.aborted) PANELS[tab](panel, node, { signal, clicked, tree: this.#tree });
    }, clicked ? 0 : SETTLE_MILLISECONDS);
  }
}

function facts(node) {
  const entries = [
    ["Name", node.name],
    ["Template", node.templateID],
    ["Created", new Date(node.createdAt).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })],
    ["Private", size(node.privateMemoryBytes)],
    ["Shared", node.state === "running" ? size(node.sharedMemoryBytes) : null],
    ...Object.entries(node.metadata),
  ];
  return entries.filter(([, value]) => value !== null).map(([name, value]) =>
    element("div", {}, element("dt", {}, visible(name)), element("dd", {}, visible(value))));
}
