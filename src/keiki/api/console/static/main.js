// Signing in, and the polling that keeps the tree and the totals live.

import { createSandbox } from "./actions.js";
import { call, forgetKey, hasKey, setKey } from "./api.js";
import { Detail } from "./detail.js";
import { $, memoryBar, rest, size } from "./dom.js";
import { Tree } from "./tree.js";

const POLL_MILLISECONDS = 1000;
const IDLE_PER_BUSY = 20;

const tree = new Tree((node) => {
  history.replaceState(null, "", `#${node?.id ?? ""}`);
  detail.show(node);
});
const detail = new Detail(tree, refreshAndSelect);
let asked = 0;
let shown = 0;

async function refresh() {
  const number = ++asked;
  const nodes = await call("GET", "/lineage", { query: { disk: false } });
  if (number < shown) return;
  shown = number;
  $("login").hidden = true;
  $("app").hidden = false;
  $("sign-out").hidden = !hasKey();
  showTotals(nodes);
  tree.update(nodes);
}

async function refreshAndSelect(id) {
  await refresh();
  if (id) tree.select(id);
}

function showTotals(nodes) {
  const inState = (state) => nodes.filter((node) => node.state === state);
  for (const state of ["running", "paused", "stored"]) {
    $(state).textContent = inState(state).length.toLocaleString("en");
  }
  const sum = (field) => inState("running").reduce((total, node) => total + node[field], 0);
  const own = sum("privateMemoryBytes");
  const shared = sum("sharedMemoryBytes");
  $("seen").textContent = size(own + shared);
  $("private").textContent = size(own);
  $("shared").textContent = `${(Math.floor(1000 * shared / (own + shared || 1)) / 10).toFixed(1)}%`;
  $("memory-bar").replaceChildren(memoryBar(own, shared, own + shared));
}

function signOut() {
  detail.close();
  forgetKey();
  location.reload();
}

async function poll() {
  for (let spent = 0; ;) {
    // A large tree is asked for less often, so that watching it costs the server little.
    await rest(Math.min(Math.max(POLL_MILLISECONDS, IDLE_PER_BUSY * spent), 5 * POLL_MILLISECONDS));
    const start = performance.now();
    try {
      await refresh();
      $("link").textContent = "";
    } catch (error) {
      if (error.status === 401) return signOut();
      $("link").textContent = error.status ? error.message : "The server does not answer";
    }
    spent = performance.now() - start;
  }
}

async function enter() {
  try {
    await refreshAndSelect(location.hash.slice(1));
  } catch (error) {
    $("login-error").textContent = error.status === 401 && !hasKey() ? "" : error.message;
    $("login").hidden = false;
    $("key").focus();
    if (error.status === 401) forgetKey();
    return;
  }
  $("key").value = "";
  poll();
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  enter();
};
$("sign-out").onclick = signOut;
$("create").onclick = () => detail.perform(createSandbox);
addEventListener("pagehide", () => detail.close());
enter();
