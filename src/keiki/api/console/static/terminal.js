// The terminal tab. A shell stays while other things are looked at, and ends with the page.

import { element } from "./dom.js";
import { sequenceFor } from "./keys.js";
import { MAX_SCROLLBACK, MODES, Screen } from "./screen.js";
import { Shell } from "./shell.js";

const SLICE_BYTES = 8192;
const BUSY_MILLISECONDS = 15;
const FLOOD_LINES = 200;
const MAX_UNSENT_REPLIES = 1024;

const terminals = new Map();

export function closeTerminals(isGone) {
  for (const id of [...terminals.keys()].filter(isGone)) {
    terminals.get(id).shell.kill();
    terminals.delete(id);
  }
}

/** Only a click starts a shell or resumes a sandbox: selecting one does neither. */
export async function showTerminal(panel, node, { signal, clicked }) {
  const offer = (text) => panel.append(element("p.offer", {}, text, element("button", {
    onclick: () => showTerminal(panel, node, { signal, clicked: true }),
  }, "Open a shell")));
  if (!clicked && (!terminals.has(node.id) || node.state === "paused")) return offer("");
  const terminal = terminals.get(node.id) ?? new Terminal(node.id);
  terminals.set(node.id, terminal);
  panel.replaceChildren(terminal.view);
  if (clicked) terminal.input.focus();
  let ending = "The shell has ended.";
  try {
    await terminal.run(signal);
  } catch (error) {
    ending = error.message;
  }
  if (signal.aborted) return;
  closeTerminals((id) => id === node.id);
  offer(ending);
}

class Terminal {
  #history = element("div");
  #grid = element("div");
  #ruler = element("span.ruler", { ariaHidden: true }, "0".repeat(100));
  #decoder = new TextDecoder();
  #screen;
  #frame;
  #running = Promise.resolve();
  #written = false;
  input = element("textarea", { ariaLabel: "Terminal", autocapitalize: "off", spellcheck: false });
  view = element("div.screen", {}, this.#ruler, this.#history, this.#grid, this.input);

  constructor(id) {
    this.shell = new Shell(id);
    this.#screen = new Screen(80, 24, (text) => this.shell.unsent < MAX_UNSENT_REPLIES && this.shell.type(text));
    this.view.onclick = () => getSelection().isCollapsed && this.input.focus({ preventScroll: true });
    this.input.onkeydown = (event) => {
      const sequence = sequenceFor(event, this.#screen.modes.has(MODES.applicationKeys));
      if (sequence) event.preventDefault(), this.#type(sequence);
    };
    this.input.oninput = (event) => event.isComposing || this.#takeText();
    this.input.addEventListener("compositionend", () => this.#takeText());
    this.input.onpaste = (event) => {
      event.preventDefault();
      const text = event.clipboardData.getData("text").replace(/\r?\n/g, "\r").replaceAll("\x1b", "");
      this.#type(this.#screen.modes.has(MODES.bracketedPaste) ? `\x1b[200~${text}\x1b[201~` : text);
    };
    new ResizeObserver(() => this.view.isConnected && this.#fit() && this.shell.resize(this.#size)).observe(this.view);
  }

  /** An aborted run may still hold output, which must come first. */
  run(signal) {
    return this.#running = this.#running.catch(() => {}).then(() => signal.aborted || this.#show(signal));
  }

  async #show(signal) {
    this.#fit();
    this.view.scrollTop = this.view.scrollHeight;
    let rested = performance.now();
    for await (const bytes of this.shell.output(this.#size, signal)) {
      for (let at = 0; at < bytes.length; at += SLICE_BYTES) {
        this.#screen.write(this.#decoder.decode(bytes.subarray(at, at + SLICE_BYTES), { stream: true }));
        this.#written = true;
        this.#frame ??= requestAnimationFrame(() => this.#draw());
        if (performance.now() - rested < BUSY_MILLISECONDS) continue;
        await new Promise((resolve) => setTimeout(resolve)); // A flood must leave room for Ctrl-C.
        rested = performance.now();
      }
    }
  }

  get #size() {
    return { cols: this.#screen.cols, rows: this.#screen.rows };
  }

  #type(text) {
    this.shell.type(text);
    this.view.scrollTop = this.view.scrollHeight;
  }

  #takeText() {
    this.#type(this.input.value);
    this.input.value = "";
  }

  /** Whether the size changed. */
  #fit() {
    const { width, height } = this.#ruler.getBoundingClientRect();
    const cols = Math.max(20, Math.floor(this.view.clientWidth / (width / 100)));
    const rows = Math.max(4, Math.floor(this.view.clientHeight / height));
    if (cols === this.#screen.cols && rows === this.#screen.rows) return false;
    this.#screen.resize(cols, rows);
    this.#draw();
    return true;
  }

  #draw() {
    const { view } = this;
    const screen = this.#screen;
    this.#frame = null;
    const following = view.scrollHeight - view.scrollTop - view.clientHeight < 20;
    // Laying out the scrollback for every frame of a flood would leave no time to read it.
    if (this.#written && screen.scrolledOff.length > FLOOD_LINES) this.#frame = requestAnimationFrame(() => this.#draw());
    else this.#history.append(...screen.scrolledOff.splice(0).slice(-MAX_SCROLLBACK).map((line) => row(line)));
    this.#written = false;
    for (let extra = this.#history.childElementCount - MAX_SCROLLBACK; extra > 0; extra--) this.#history.firstChild.remove();
    const cursor = screen.modes.has(MODES.cursor) ? Math.min(screen.x, screen.cols - 1) : -1;
    this.#grid.replaceChildren(...screen.lines.map((line, y) => row(line, y === screen.y ? cursor : -1)));
    if (following) view.scrollTop = view.scrollHeight;
  }
}

function row(line, cursor = -1) {
  const end = 1 + Math.max(cursor, line.findLastIndex(({ text, style }) => text !== " " || style.inverse || style.background !== undefined));
  const runs = [];
  for (let x = 0; x < end; x++) {
    const { text, style } = line[x];
    if (!text) continue;
    // Other scripts come from other fonts, so each such character is held to its cells.
    const kind = (x === cursor ? ".cursor" : "") + (text < "\x7f" ? "" : line[x + 1]?.text === "" ? ".wide" : ".narrow");
    const last = runs.at(-1);
    if (!kind && last?.kind === "" && last.style === style) last.text += text;
    else runs.push({ text, style, kind });
  }
  return element("div", {}, ...runs.map(span));
}

function span({ text, style, kind }) {
  const made = element(`span${kind}`, {}, text);
  const [ink, paper] = [color(style.color), color(style.background)];
  made.style.color = style.inverse ? paper || "var(--terminal)" : ink;
  made.style.background = style.inverse ? ink || "var(--terminal-ink)" : paper;
  made.classList.add(...["bold", "dim", "italic", "underline"].filter((name) => style[name]));
  return made;
}

function color(value) {
  if (value === undefined) return "";
  if (Array.isArray(value)) return `rgb(${value})`;
  if (value < 16) return `var(--ansi-${value})`;
  if (value >= 232) return color(Array(3).fill(8 + 10 * (value - 232)));
  return color([36, 6, 1].map((place) => Math.floor((value - 16) / place) % 6).map((level) => level && 55 + 40 * level));
}
