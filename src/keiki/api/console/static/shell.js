// A login shell in a sandbox, over envd's process service.

import { chunks, connect, send } from "./api.js";

const PROGRAM = {
  cmd: "/bin/sh",
  args: ["-c", "command -v bash > /dev/null && exec bash -l; exec sh -l"],
  envs: { TERM: "xterm-256color", LANG: "C.UTF-8" },
};
const LEASE_SECONDS = 300;
const RENEW_MILLISECONDS = 60_000;
const FRAME_HEAD = 5;
const MAX_INPUT = 1 << 16;

export class Shell {
  #id;
  #token;
  #started;
  #renewed = 0;
  #unsent = "";
  #sending = false;
  // After a rollback, its PID could be another process's.
  #process = { tag: `console-${crypto.getRandomValues(new Uint32Array(2)).join("-")}` };

  constructor(id) {
    this.#id = id;
  }

  get unsent() {
    return this.#unsent.length;
  }

  /** Starts it, or attaches to it again. Yields its bytes until it ends or `signal` aborts. */
  async* output(size, signal) {
    await this.#renew();
    const [method, request] = this.#started
      ? ["Connect", { process: this.#process }]
      : ["Start", { process: PROGRAM, pty: { size }, ...this.#process }];
    const headers = { "Content-Type": "application/connect+json", "Keepalive-Ping-Interval": 60 };
    const reply = await this.#send(method, { body: frame(request), signal }, headers);
    this.#started = true;
    for await (const { event, error } of messages(reply)) {
      if (error) throw new Error(error.message);
      if (!event || event.end) return;
      if (event.start) this.resize(size), this.#flush();
      if (event.data) yield Uint8Array.from(atob(event.data.pty), (byte) => byte.charCodeAt(0));
      if (performance.now() - this.#renewed > RENEW_MILLISECONDS) await this.#renew();
    }
  }

  type(text) {
    this.#unsent += text;
    this.#flush();
  }

  resize(size) {
    return this.#call("Update", { pty: { size } });
  }

  kill() {
    return this.#call("SendSignal", { signal: "SIGNAL_SIGKILL" }, { keepalive: true });
  }

  /** One request at a time keeps the keys in order. */
  async #flush() {
    if (this.#sending || !this.#started) return;
    this.#sending = true;
    while (this.#unsent) {
      const bytes = new TextEncoder().encode(this.#unsent);
      this.#unsent = "";
      for (let at = 0; at < bytes.length; at += MAX_INPUT) {
        const pty = btoa(String.fromCharCode(...bytes.subarray(at, at + MAX_INPUT)));
        await this.#call("SendInput", { input: { pty } });
      }
    }
    this.#sending = false;
  }

  async #renew() {
    this.#renewed = performance.now();
    this.#token = (await connect(this.#id, LEASE_SECONDS)).envdAccessToken;
  }

  /** A failure means that the shell has ended, which its output reports. */
  async #call(method, fields, options) {
    if (this.#started) await this.#send(method, { json: { process: this.#process, ...fields }, ...options }).catch(() => {});
  }

  #send(method, options, more) {
    const headers = { "E2b-Sandbox-Id": this.#id, "X-Access-Token": this.#token, ...more };
    return send("POST", `/process.Process/${method}`, { ...options, headers });
  }
}

function frame(message) {
  const body = new TextEncoder().encode(" ".repeat(FRAME_HEAD) + JSON.stringify(message)).fill(0, 0, FRAME_HEAD);
  new DataView(body.buffer).setUint32(1, body.length - FRAME_HEAD);
  return body;
}

async function* messages(reply) {
  let pending = new Uint8Array();
  for await (const chunk of chunks(reply)) {
    const joined = new Uint8Array(pending.length + chunk.length);
    joined.set(pending);
    joined.set(chunk, pending.length);
    for (pending = joined; pending.length >= FRAME_HEAD;) {
      const end = FRAME_HEAD + new DataView(pending.buffer, pending.byteOffset).getUint32(1);
      if (pending.length < end) break;
      yield JSON.parse(new TextDecoder().decode(pending.subarray(FRAME_HEAD, end)));
      pending = pending.subarray(end);
    }
  }
}
