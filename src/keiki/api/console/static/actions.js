// What the buttons do. Each resolves to {note, select} when done, or to null if it was cancelled.

import { LIFETIME_SECONDS, call, connect, route } from "./api.js";
import { ask, element, label, visible } from "./dom.js";

const short = (node) => node.id.slice(0, 8);
const checkbox = (name) => element("input", { type: "checkbox", name });

export const choice = (node) =>
  element("option", { value: node.id }, visible(`${short(node)} ${label(node).slice(0, 60)}`));

/** A sandbox's own snapshots, newest first, and then the others. */
export function snapshotsFor(node, tree) {
  const snapshots = [...tree.nodes.values()].filter((each) => each.kind === "snapshot");
  const own = (each) => each.parentID === node.id;
  return snapshots.sort((a, b) => own(b) - own(a) || Date.parse(b.createdAt) - Date.parse(a.createdAt));
}

/** [name, action, why it is not available]. */
export function actionsFor(node, tree) {
  if (node.kind === "snapshot") {
    return [["Start a sandbox", (node) => start(node.id)], ["Delete", deleteSnapshot]];
  }
  return [
    ["Fork", fork],
    ["Snapshot", snapshot],
    node.state === "paused" ? ["Resume", resume] : ["Pause", pause],
    ["Roll back", rollBack, !snapshotsFor(node, tree).length && "There is no snapshot"],
    ["Promote", promote, !parentSandbox(node, tree) && "It has no parent"],
    ["Kill", kill],
  ];
}

const parentSandbox = (node, tree) => tree.ancestors(node).find((each) => each.kind === "sandbox");

export async function createSandbox() {
  const template = element("input", { name: "template", value: "base", required: true });
  const answer = await ask({ title: "New sandbox", text: "It lives for an hour.", fields: [["Template", template]], verb: "Start" });
  return answer && start(answer.template.trim());
}

async function start(templateID) {
  const made = await call("POST", "/v2/sandboxes", { json: { templateID, timeout: LIFETIME_SECONDS } });
  return { note: "Started", select: made.sandboxID };
}

async function fork(node) {
  const answer = await ask({
    title: `Fork ${short(node)}`,
    text: "Each copy has its memory, processes and files, and lives for an hour.",
    fields: [
      ["Copies", element("input", { name: "count", type: "number", min: 1, max: 100, value: 1, required: true })],
      ["Cut their internet access", checkbox("offline")],
    ],
    verb: "Fork",
  });
  if (!answer) return null;
  const json = { count: Number(answer.count), timeout: LIFETIME_SECONDS, allow_internet_access: answer.offline ? false : null };
  const begun = performance.now();
  const failed = (await call("POST", route`/sandboxes/${node.id}/fork`, { json })).filter((each) => each.error);
  if (failed.length) throw new Error(`${failed.length} of ${json.count} copies failed: ${failed[0].error.message}`);
  return { note: `Forked ${json.count} in ${Math.round(performance.now() - begun)} ms` };
}

async function snapshot(node) {
  await call("POST", route`/sandboxes/${node.id}/snapshots`, { json: {} });
  return { note: "Snapshot stored" };
}

async function pause(node) {
  await call("POST", route`/sandboxes/${node.id}/pause`, { json: {} });
  return { note: "Paused" };
}

async function resume(node) {
  await connect(node.id, LIFETIME_SECONDS);
  return { note: "Resumed" };
}

async function rollBack(node, tree) {
  const options = snapshotsFor(node, tree).map((each) => {
    const option = choice(each);
    option.append(` (${new Date(each.createdAt).toLocaleString()})`);
    return option;
  });
  const json = await ask({
    title: `Roll ${short(node)} back`,
    text: "Its memory, processes and files become the snapshot's. What it did since is lost.",
    fields: [["Snapshot", element("select", { name: "snapshotID" }, ...options)]],
    verb: "Roll back",
    danger: true,
  });
  if (!json) return null;
  await call("POST", route`/sandboxes/${node.id}/rollback`, { json });
  return { note: "Rolled back" };
}

async function promote(node) {
  const text = "It takes over its parent's ID, tokens and ports. What the parent did since the fork is lost.";
  if (!await ask({ title: `Promote ${short(node)}`, text, verb: "Promote", danger: true })) return null;
  const parent = await call("POST", route`/sandboxes/${node.id}/promote`);
  return { note: "Promoted", select: parent.sandboxID };
}

async function kill(node) {
  const answer = await ask({
    title: `Kill ${short(node)}`,
    text: "Its memory and files are lost. Snapshots stay.",
    fields: node.descendants ? [["Kill its descendants too", checkbox("tree")]] : [],
    verb: "Kill",
    danger: true,
  });
  if (!answer) return null;
  await call("DELETE", answer.tree ? route`/lineage/${node.id}` : route`/sandboxes/${node.id}`);
  return { note: "Killed", select: node.parentID };
}

async function deleteSnapshot(node) {
  const text = "Sandboxes that came from it run on.";
  if (!await ask({ title: `Delete ${short(node)}`, text, verb: "Delete", danger: true })) return null;
  await call("DELETE", route`/templates/${node.id}`);
  return { note: "Deleted", select: node.parentID };
}
