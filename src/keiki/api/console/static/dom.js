// Every element is made here, and every string becomes a text node.

export const $ = (id) => document.getElementById(id);

/** `element("p.faint", {title}, "text", child)`. False and null children are left out. */
export function element(kind, properties, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = Object.assign(document.createElement(tag), properties);
  made.classList.add(...classes);
  made.append(...children.filter((child) => child || child === 0));
  return made;
}

/** Leaves unchanged text alone, so that a refresh does not drop the user's selection. */
export function replaceIfChanged(parent, ...children) {
  const same = children.length === parent.childNodes.length &&
    children.every((child, index) => child.isEqualNode(parent.childNodes[index]));
  if (!same) parent.replaceChildren(...children);
}

export function size(bytes) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  let unit = 0;
  for (; bytes >= 1000 && unit < units.length - 1; unit++) bytes /= 1024;
  return `${bytes.toFixed(unit > 1 && bytes < 100 ? 1 : 0)} ${units[unit]}`;
}

export function age(moment) {
  const seconds = Math.max(0, (Date.now() - Date.parse(moment)) / 1000);
  const [unit, length] = [["d", 86400], ["h", 3600], ["m", 60]]
    .find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${Math.floor(seconds / length)}${unit}`;
}

/** Shows what could hide or reorder text: control characters and changes of direction. */
export function visible(text) {
  return text.replace(
    /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
}

/** A snapshot's bare name, or the metadata that sets a sandbox apart from its parent. */
export function label(node, parent) {
  if (node.name) return node.name.replace(/^.*\/|:default$/g, "");
  const all = Object.entries(node.metadata);
  const own = all.filter(([name, value]) => parent?.metadata[name] !== value);
  return (own.length ? own : all).map(([name, value]) => name === "name" ? value : `${name}=${value}`).join(" ");
}

export function memoryBar(privateBytes, sharedBytes, scale) {
  const parts = [["private", privateBytes], ["shared", sharedBytes]].map(([kind, bytes]) => {
    const part = element(`i.${kind}`, { hidden: !bytes });
    part.style.width = `${(100 * bytes / (scale || 1)).toFixed(1)}%`;
    return part;
  });
  return element("span.bar", {}, ...parts);
}

/** A failure stays until it is clicked. */
export function toast(text, failed = false) {
  const note = element(failed ? "button.toast.error" : "button.toast", {}, text);
  note.onclick = () => note.remove();
  $("toasts").append(note);
  if (!failed) setTimeout(() => note.remove(), 4000);
}

/** Resolves to the named fields' values, or to null if the user cancels. */
export function ask({ title, text, fields = [], verb, danger = false }) {
  const dialog = $("dialog");
  return new Promise((resolve) => {
    const cancel = element("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
    const onsubmit = () => resolve(Object.fromEntries(new FormData(form)));
    const form = element("form", { method: "dialog", onsubmit },
      element("h2", {}, title),
      element("p.faint", {}, text),
      ...fields.map(([name, control]) => element("label", {}, name, control)),
      element("div.toolbar", {}, cancel, element(danger ? "button.danger" : "button.primary", {}, verb)));
    dialog.onclose = () => dialog.open || resolve(null);
    dialog.replaceChildren(form);
    dialog.showModal();
  });
}

/** Resolves after a time, and only once the tab can be seen. */
export async function rest(milliseconds) {
  await new Promise((resolve) => setTimeout(resolve, milliseconds));
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
