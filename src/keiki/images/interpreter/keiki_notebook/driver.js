// Evaluates cells. Requests, replies and interrupts each have a pipe.
const { Session } = require("inspector"), net = require("net"), readline = require("readline");
const { Worker } = require("worker_threads"), util = require("util"), fs = require("fs");
const [requests, replies, interrupts] = process.argv.slice(1).map(Number);
const send = (message) => {
  const data = Buffer.from(JSON.stringify(message) + "\n");
  for (let sent = 0; sent < data.length; ) sent += fs.writeSync(replies, data, sent);
};
for (const name of ["stdout", "stderr"]) {
  process[name].write = (text, ...rest) => {
    send({ stream: name, text: typeof text === "string" ? text : Buffer.from(text).toString() });
    rest.find((each) => typeof each === "function")?.();
    return true;
  };
}
process.on("uncaughtException", (error) => console.error(error));
process.on("SIGINT", () => {});
// Only another thread can stop a loop that never yields.
new Worker(`
  const session = new (require("inspector").Session)();
  session.connectToMainThread();
  const done = () => require("worker_threads").parentPort.postMessage(0);
  new (require("net").Socket)({ fd: ${interrupts}, writable: false })
    .on("data", () => session.post("Runtime.terminateExecution", done));
`, { eval: true }).on("message", () => finish({ error: ["Interrupted", "", ""] }));

const session = new Session();
session.connect();
let finish = () => {};
const show = Symbol.for("keiki.show");
globalThis[show] = (value, failed) => {
  if (!failed) return value === undefined ? {} : { result: util.inspect(value) };
  return { error: [value?.name ?? "Error", String(value?.message ?? value), String(value?.stack ?? "")] };
};
// Only modules may have import statements, so each becomes a call.
globalThis[Symbol.for("keiki.import")] = (name) => import(name);
const IMPORT = /^[ \t]*import\s+(?:([\w$]+)\s*,?\s*)??(?:\*\s*as\s+([\w$]+)|(\{[^{}]*\}))?(?:\s*from\s*)?(["'][^"'\n]+["']);?/gm;
const withoutImports = (code) => code.replace(IMPORT, (statement, first, all, some, name, at) => {
  if (code.slice(0, at).split("`").length % 2 === 0) return statement; // Inside a template string.
  const loaded = `await globalThis[Symbol.for("keiki.import")](${name})`;
  const targets = [first && `{ default: ${first} }`, all, some?.replace(/\s+as\s+/g, ": ")];
  return targets.filter(Boolean).map((to) => `const ${to} = ${loaded};`).join(" ") || `void ${loaded};`;
});
const global = new Promise((resolve) =>
  session.post("Runtime.evaluate", { expression: "globalThis" }, (_, r) => resolve(r.result.objectId)));

readline.createInterface({ input: new net.Socket({ fd: requests, writable: false }) })
  .on("close", () => process.exit())
  .on("line", async (line) => {
    const { code, changes, env } = JSON.parse(line), objectId = await global;
    Object.assign(process.env, changes);
    const hidden = Object.keys(env).map((name) => [name, process.env[name]]);
    Object.assign(process.env, env);
    let finished = false;
    const done = (finish = (outcome) => {
      if (finished) return;
      finished = true;
      for (const [name, value] of hidden) {
        if (value === undefined) delete process.env[name];
        else process.env[name] = value;
      }
      session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
      send(outcome);
    });
    const options = { expression: withoutImports(code), replMode: true, awaitPromise: true, objectGroup: "cell" };
    session.post("Runtime.evaluate", options, (failure, reply) => {
      if (failure) return done({ error: ["Interrupted", failure.message, ""] });
      const { value, unserializableValue, objectId: id } = reply.exceptionDetails?.exception ?? reply.result;
      session.post("Runtime.callFunctionOn", {
        objectId,
        functionDeclaration: "function (...all) { return this[Symbol.for('keiki.show')](...all) }",
        arguments: [{ value, unserializableValue, objectId: id }, { value: !!reply.exceptionDetails }],
        returnByValue: true,
      }, (_, shown) => done(shown?.result?.value ?? {}));
    });
  });
