// The fork tree. Only the rows in view exist, so its size does not matter.

import { $, age, element, label, memoryBar, replaceIfChanged, size, visible } from "./dom.js";

const ROW_PIXELS = 30;
const SPARE_ROWS = 8;
const MAX_INDENT = 10;

export class Tree {
  /** By ID, each parent before its children. */
  nodes = new Map();
  #rows = [];
  #elements = new Map();
  #folded = new Set();
  #selected = null;
  #largest = 0;
  #onSelection;

  /** `onSelection` gets the selected node whenever it or its facts change. */
  constructor(onSelection) {
    this.#onSelection = onSelection;
    $("tree").onscroll = () => this.#draw();
    $("tree").onkeydown = (event) => this.#navigate(event);
    // A refresh between the press and the release would swallow a click.
    $("tree").onmousedown = ({ target }) => {
      const id = target.closest(".row")?.dataset.id;
      if (id && target.closest(".fold")) this.#fold(id, !this.#folded.has(id));
      else if (id) this.select(id);
    };
    $("filter").oninput = () => this.#arrange();
    new ResizeObserver(() => this.#draw()).observe($("tree"));
  }

  update(nodes) {
    this.nodes = new Map(nodes.map((node) => [node.id, { ...node, descendants: 0 }]));
    this.#largest = 0;
    for (const node of [...this.nodes.values()].reverse()) {
      const parent = this.nodes.get(node.parentID);
      if (parent) parent.descendants += node.descendants + 1;
      this.#largest = Math.max(this.#largest, node.privateMemoryBytes + node.sharedMemoryBytes);
    }
    this.#arrange();
    this.#onSelection(this.nodes.get(this.#selected));
  }

  ancestors(node) {
    const found = [];
    while ((node = this.nodes.get(node.parentID))) found.push(node);
    return found;
  }

  select(id) {
    const node = this.nodes.get(id);
    if (!node) return;
    this.#selected = id;
    for (const ancestor of this.ancestors(node)) this.#folded.delete(ancestor.id);
    this.#arrange();
    const view = $("tree");
    const top = this.#rows.findIndex((row) => row.node === node) * ROW_PIXELS;
    if (top >= 0) view.scrollTop = Math.min(top, Math.max(view.scrollTop, top + ROW_PIXELS - view.clientHeight));
    this.#onSelection(node);
  }

  #fold(id, folded) {
    if (folded) this.#folded.add(id);
    else this.#folded.delete(id);
    this.#arrange();
  }

  #navigate(event) {
    const at = this.#rows.findIndex((row) => row.node.id === this.#selected);
    const page = Math.floor($("tree").clientHeight / ROW_PIXELS);
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity }[event.key];
    if (step) this.select(this.#rows[Math.max(0, Math.min(at + step, this.#rows.length - 1))]?.node.id);
    else if (["ArrowLeft", "ArrowRight"].includes(event.key)) this.#fold(this.#selected, event.key === "ArrowLeft");
    else return;
    event.preventDefault();
  }

  /** The nodes that match the filter, and their ancestors. */
  #wanted(words) {
    const wanted = new Set();
    for (const node of [...this.nodes.values()].reverse()) {
      const pairs = Object.entries(node.metadata).map((pair) => pair.join("="));
      const text = [node.id, node.kind, node.state, node.name, ...pairs].join(" ").toLowerCase();
      if (wanted.has(node.id) || words.every((word) => text.includes(word))) wanted.add(node.id).add(node.parentID);
    }
    return [...this.nodes.values()].filter((node) => wanted.has(node.id));
  }

  #arrange() {
    const words = $("filter").value.toLowerCase().match(/\S+/g);
    const nodes = words ? this.#wanted(words) : [...this.nodes.values()];
    const youngest = new Map(nodes.map((node) => [node.parentID, node]));
    const rows = new Map();
    for (const node of nodes) {
      const above = rows.get(node.parentID);
      if (node.parentID && !above?.open) continue;
      const last = youngest.get(node.parentID) === node;
      const through = above ? above.guides.map((guide) => ({ tee: "pipe", elbow: "gap" })[guide] ?? guide) : [];
      rows.set(node.id, {
        node,
        level: (above?.level ?? 0) + 1,
        guides: above ? [...through, last ? "elbow" : "tee"].slice(-MAX_INDENT) : [],
        open: youngest.has(node.id) && Boolean(words || !this.#folded.has(node.id)),
      });
    }
    this.#rows = [...rows.values()];
    $("rows").style.height = `${rows.size * ROW_PIXELS}px`;
    $("no-rows").hidden = rows.size > 0;
    $("no-rows").textContent = this.nodes.size ? "Nothing matches the filter." : "No sandboxes yet.";
    this.#draw();
  }

  #draw() {
    const view = $("tree");
    const count = Math.ceil(view.clientHeight / ROW_PIXELS) + 2 * SPARE_ROWS;
    // The list may just have shrunk to less than what was scrolled past.
    const first = Math.max(0, Math.min(Math.floor(view.scrollTop / ROW_PIXELS) - SPARE_ROWS, this.#rows.length - count));
    const rows = this.#rows.slice(first, first + count);
    this.#elements = new Map(rows.map((row) => [row.node.id, this.#element(row)]));
    $("rows").style.paddingTop = `${first * ROW_PIXELS}px`;
    replaceIfChanged($("rows"), ...this.#elements.values());
    view.setAttribute("aria-activedescendant", `node-${this.#selected}`);
  }

  #element({ node, level, guides, open }) {
    const { id, privateMemoryBytes: own, sharedMemoryBytes: shared } = node;
    const row = this.#elements.get(id) ?? element("div.row", { id: `node-${id}`, role: "treeitem" });
    Object.assign(row, { ariaLevel: level, ariaSelected: id === this.#selected, ariaExpanded: node.descendants ? open : null });
    row.dataset.id = id;
    replaceIfChanged(row,
      element("span.name", {},
        ...guides.map((guide) => element(`i.guide.${guide}`)),
        element(`i.mark.${node.state}`, { title: node.state }),
        element("code", {}, id.slice(0, 8)),
        element("bdi", {}, visible(label(node, this.nodes.get(node.parentID)).slice(0, 200))),
        node.state !== "running" && element("span.faint", {}, node.kind === "snapshot" ? "snapshot" : node.state),
        node.descendants > 0 && element("span.fold", { title: "Descendants" }, node.descendants)),
      memoryBar(own, shared, this.#largest),
      element("span.number", {}, own ? size(own) : "–"),
      element("span.number.faint", {}, shared ? size(shared) : "–"),
      element("span.number.faint", {}, age(node.createdAt)));
    return row;
  }
}
