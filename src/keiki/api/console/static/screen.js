// The part of xterm that shells, editors and pagers use: text in, a grid of cells out.
// A guest can move and colour text here, and nothing else: titles, links and the clipboard are dropped.

export const MAX_SCROLLBACK = 2000;
const MAX_SEQUENCE = 128;
const MAX_CELL = 16;
const PLAIN = Object.freeze({});
const ZERO_WIDTH = /[\p{Mn}\p{Me}\p{Cf}]/u;
const WIDE = /[\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\ufe30-\ufe6f\uff00-\uff60\uffe0-\uffe6\u{20000}-\u{3fffd}\p{Emoji_Presentation}]/u;
const LINE_DRAWING = Object.fromEntries([..."`afgjklmnqtuvwx~"].map((from, index) => [from, "◆▒°±┘┐┌└┼─├┤┴┬│·"[index]]));
const ATTRIBUTES = {
  1: { bold: true }, 2: { dim: true }, 3: { italic: true }, 4: { underline: true }, 7: { inverse: true },
  22: { bold: false, dim: false }, 23: { italic: false }, 24: { underline: false }, 27: { inverse: false },
  39: { color: undefined }, 49: { background: undefined },
};
export const MODES = { applicationKeys: 1, wrap: 7, cursor: 25, bracketedPaste: 2004 };

const clamp = (value, least, most) => Math.max(least, Math.min(value, most));

export class Screen {
  /** Rows of {text, style}. A wide character's second cell has no text. */
  lines = [];
  /** Rows that left by the top. Whoever shows them takes them. */
  scrolledOff = [];
  x = 0;
  y = 0;
  #reply;
  #state = this.#text;
  #sequence = "";
  #style = PLAIN;
  #saved;
  #mainLines;
  #top;
  #bottom;
  #lineDrawing;
  #last = " ";

  /** `reply` gets what the terminal types by itself, such as the cursor's position. */
  constructor(cols, rows, reply) {
    this.#reply = reply;
    this.resize(cols, rows);
    this.#reset();
  }

  write(text) {
    for (const character of text) this.#state(character);
  }

  resize(cols, rows) {
    Object.assign(this, { cols, rows });
    for (; this.y >= rows; this.y--) this.#keep(this.lines.shift());
    const fit = (lines) => Array.from({ length: rows }, (_, y) =>
      this.#blanks(cols, PLAIN).map((blank, x) => lines[y]?.[x] ?? blank));
    this.lines = fit(this.lines);
    this.#mainLines &&= fit(this.#mainLines);
    [this.#top, this.#bottom] = [0, rows - 1];
    this.#move(this.x, this.y);
  }

  #reset() {
    this.#style = PLAIN;
    this.#mainLines = this.#saved = null;
    this.#lineDrawing = false;
    this.modes = new Set([MODES.wrap, MODES.cursor]);
    this.lines = this.#blankLines(this.rows);
    [this.x, this.y, this.#top, this.#bottom] = [0, 0, 0, this.rows - 1];
  }

  #text(character) {
    if (character >= " " && (character < "\x7f" || character > "\x9f")) this.#print(character);
    else if (character === "\x1b") this.#state = this.#escape;
    else if (character === "\r") this.x = 0;
    else if ("\n\v\f".includes(character)) this.#lineFeed();
    else if (character === "\b") this.#move(Math.min(this.x, this.cols - 1) - 1, this.y);
    else if (character === "\t") this.#move((this.x | 7) + 1, this.y);
  }

  #escape(character) {
    this.#state = this.#text;
    this.#sequence = "";
    if (character === "[") this.#state = this.#controlSequence;
    else if ("]P^_X".includes(character)) this.#state = this.#string;
    else if (character >= " " && character <= "/") {
      this.#state = (set) => {
        if (character === "(") this.#lineDrawing = set === "0";
        this.#state = this.#text;
      };
    } else if (character === "7") this.#save();
    else if (character === "8") this.#restore();
    else if (character === "c") this.#reset();
    else if (character === "D") this.#lineFeed();
    else if (character === "E") this.write("\r\n");
    else if (character === "M" && this.y === this.#top) this.#scroll(this.#top, -1);
    else if (character === "M") this.#move(this.x, this.y - 1);
    else if (character === "\x1b") this.#state = this.#escape;
  }

  #string(character) {
    if (character === "\x1b") this.#state = this.#escape;
    else if ("\x07\x18".includes(character)) this.#state = this.#text;
  }

  #controlSequence(character) {
    if (character < " ") return this.#text(character);
    if (character < "@") {
      if (this.#sequence.length < MAX_SEQUENCE) this.#sequence += character;
      return;
    }
    this.#state = this.#text;
    const [, prefix, numbers] = /^(\??)([\d;:]*)$/.exec(this.#sequence) ?? [];
    if (numbers === undefined) return;
    const values = numbers.split(";").map((text) => Math.min(parseInt(text) || 0, 9999));
    if (!prefix) this.#perform(character, values);
    else if ("hl".includes(character)) values.forEach((mode) => this.#setMode(mode, character === "h"));
  }

  #perform(command, values) {
    const { y, cols, rows } = this;
    const x = Math.min(this.x, cols - 1);
    const count = values[0] || 1;
    const line = this.lines[y];
    const across = Math.min(count, cols - x);
    const inRegion = y >= this.#top && y <= this.#bottom;
    switch (command) {
      case "A": return this.#move(x, Math.max(y - count, inRegion ? this.#top : 0));
      case "B": return this.#move(x, Math.min(y + count, inRegion ? this.#bottom : rows));
      case "C": return this.#move(x + count, y);
      case "D": return this.#move(x - count, y);
      case "E": return this.#move(0, y + count);
      case "F": return this.#move(0, y - count);
      case "G": return this.#move(count - 1, y);
      case "d": return this.#move(x, count - 1);
      case "H": case "f": return this.#move((values[1] || 1) - 1, count - 1);
      case "J": return this.#eraseScreen(values[0]);
      case "K": return this.#eraseLine(values[0]);
      case "X": return line.splice(x, across, ...this.#blanks(across));
      case "P": return line.splice(x, across), line.push(...this.#blanks(across));
      case "@": return line.splice(x, 0, ...this.#blanks(across)), line.splice(cols);
      case "L": return inRegion && this.#scroll(y, -count);
      case "M": return inRegion && this.#scroll(y, count);
      case "S": return this.#scroll(this.#top, count);
      case "T": return this.#scroll(this.#top, -count);
      case "b": return this.write(this.#last.repeat(Math.min(count, cols)));
      case "m": return this.#setStyle(values);
      case "r": return this.#setRegion(count - 1, Math.min(values[1] || rows, rows) - 1);
      case "s": return this.#save();
      case "u": return this.#restore();
      case "c": return this.#reply("\x1b[?1;2c");
      case "n": return count === 6 && this.#reply(`\x1b[${y + 1};${x + 1}R`);
    }
  }

  #print(character) {
    const ascii = character < "\x7f";
    if (!ascii && ZERO_WIDTH.test(character)) {
      const cell = this.lines[this.y][this.x - 1];
      if (cell?.text && cell.text.length < MAX_CELL) this.lines[this.y][this.x - 1] = { ...cell, text: cell.text + character };
      return;
    }
    const wide = !ascii && WIDE.test(character);
    // The cursor rests past the last column, and only the next character wraps.
    if (this.x + wide >= this.cols) {
      if (this.modes.has(MODES.wrap)) this.write("\r\n");
      else this.x = this.cols - 1 - wide;
    }
    const text = (this.#lineDrawing && LINE_DRAWING[character]) || character;
    this.lines[this.y][this.x++] = { text, style: this.#style };
    if (wide) this.lines[this.y][this.x++] = { text: "", style: this.#style };
    this.#last = character;
  }

  #move(x, y) {
    this.x = clamp(x, 0, this.cols - 1);
    this.y = clamp(y, 0, this.rows - 1);
  }

  #lineFeed() {
    if (this.y !== this.#bottom) return this.#move(this.x, this.y + 1);
    const [gone] = this.#scroll(this.#top, 1);
    if (this.#top === 0) this.#keep(gone);
  }

  #keep(line) {
    if (this.#mainLines) return;
    if (this.scrolledOff.push(line) > 2 * MAX_SCROLLBACK) this.scrolledOff.splice(0, MAX_SCROLLBACK);
  }

  /** Up by `count` rows, or down if it is negative, from `top` to the region's bottom. */
  #scroll(top, count) {
    const rows = Math.min(Math.abs(count), this.#bottom + 1 - top);
    const end = this.#bottom + 1 - rows;
    const gone = this.lines.splice(count > 0 ? top : end, rows);
    this.lines.splice(count > 0 ? end : top, 0, ...this.#blankLines(rows));
    return gone;
  }

  #blanks(count, style = this.#style.background === undefined ? PLAIN : { background: this.#style.background }) {
    return Array(count).fill({ text: " ", style });
  }

  #blankLines(count) {
    return Array.from({ length: count }, () => this.#blanks(this.cols));
  }

  #eraseLine(part) {
    this.lines[this.y].fill(this.#blanks(1)[0], part ? 0 : this.x, part === 1 ? this.x + 1 : this.cols);
  }

  #eraseScreen(part) {
    if (part > 2) return;
    this.#eraseLine(part);
    const [start, end] = [part ? 0 : this.y + 1, part === 1 ? this.y : this.rows];
    this.lines.splice(start, end - start, ...this.#blankLines(end - start));
  }

  #setRegion(top, bottom) {
    if (top < bottom) [this.#top, this.#bottom, this.x, this.y] = [top, bottom, 0, 0];
  }

  #save() {
    this.#saved = [this.x, this.y, this.#style];
  }

  #restore() {
    const [x, y, style] = this.#saved ?? [0, 0, PLAIN];
    this.#move(x, y);
    this.#style = style;
  }

  #setMode(mode, on) {
    if (on) this.modes.add(mode);
    else this.modes.delete(mode);
    if (![47, 1047, 1049].includes(mode) || on === Boolean(this.#mainLines)) return;
    if (on) this.#save();
    [this.#mainLines, this.lines] = on ? [this.lines, this.#blankLines(this.rows)] : [null, this.#mainLines];
    if (!on) this.#restore();
  }

  /** A colour is an index into xterm's 256, or [red, green, blue]. */
  #setStyle(values) {
    let style = this.#style;
    while (values.length) {
      const code = values.shift();
      const part = Math.floor(code / 10) % 2 ? "color" : "background";
      let change = ATTRIBUTES[code];
      if (code === 38 || code === 48) change = { [part]: values.shift() === 2 ? values.splice(0, 3) : values.shift() };
      else if (code % 10 < 8 && [3, 4, 9, 10].includes(Math.floor(code / 10))) change = { [part]: code % 10 + (code >= 90 ? 8 : 0) };
      style = code ? { ...style, ...change } : PLAIN;
    }
    this.#style = style;
  }
}
