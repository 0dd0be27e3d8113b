// What xterm sends for the keys that are not text.

const PLAIN = { Enter: "\r", Backspace: "\x7f", Tab: "\t", Escape: "\x1b" };
const CURSOR = { ArrowUp: "A", ArrowDown: "B", ArrowRight: "C", ArrowLeft: "D", Home: "H", End: "F" };
const FUNCTION = { F1: "P", F2: "Q", F3: "R", F4: "S" };
const NUMBERED = { Insert: 2, Delete: 3, PageUp: 5, PageDown: 6, F5: 15, F6: 17, F7: 18, F8: 19, F9: 20, F10: 21 };

/** Undefined leaves the key to the browser: text, pasting, and Shift-Tab to get out. */
export function sequenceFor({ key, shiftKey, altKey, ctrlKey, metaKey, isComposing }, applicationKeys) {
  if (metaKey || isComposing || (shiftKey && ["Tab", "Insert"].includes(key))) return;
  const modifiers = 1 + shiftKey + 2 * altKey + 4 * ctrlKey;
  const letter = CURSOR[key] ?? FUNCTION[key];
  if (letter && modifiers > 1) return `\x1b[1;${modifiers}${letter}`;
  if (letter) return `\x1b${applicationKeys || key in FUNCTION ? "O" : "["}${letter}`;
  if (key in NUMBERED) return `\x1b[${NUMBERED[key]}${modifiers > 1 ? `;${modifiers}` : ""}~`;
  if (key in PLAIN) return (altKey ? "\x1b" : "") + PLAIN[key];
  if (altKey && !ctrlKey && /^[a-z.]$/.test(key)) return `\x1b${key}`;
  if (ctrlKey && !altKey && /^[a-uw-z@[\\\]^_ ]$/.test(key)) return String.fromCharCode(key.charCodeAt(0) & 31);
}
