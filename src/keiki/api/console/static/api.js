// Requests to the server. The key is never a cookie, which guests' pages on sibling hosts could
// set or ride on. Session storage belongs to this origin and this tab.

const KEY = "keiki.key";

export const LIFETIME_SECONDS = 3600;
export const hasKey = () => sessionStorage.getItem(KEY) !== null;
export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

/** A template tag that quotes each value as one segment of a path. */
export const route = (parts, ...values) => String.raw({ raw: parts }, ...values.map(encodeURIComponent));

export async function send(method, path, { query = {}, json, headers, ...options } = {}) {
  const url = new URL(`..${path}`, location.href);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  const reply = await fetch(url, {
    method,
    credentials: "omit",
    cache: "no-store",
    body: json && JSON.stringify(json),
    headers: { "X-API-Key": sessionStorage.getItem(KEY) ?? "", "Content-Type": "application/json", ...headers },
    ...options,
  });
  if (reply.ok) return reply;
  const failure = await reply.json().catch(() => ({ message: `The server answered ${reply.status}` }));
  throw Object.assign(new Error(failure.message), { status: reply.status });
}

export async function call(method, path, options) {
  const reply = await send(method, path, options);
  return reply.status === 204 ? null : reply.json();
}

/** Resumes a paused sandbox, and leaves it at least `seconds` to live. */
export const connect = (id, seconds) => call("POST", route`/v2/sandboxes/${id}/connect`, { json: { timeout: seconds } });

/** Safari cannot iterate over a reply's body by itself. */
export async function* chunks(reply) {
  const reader = reply.body.getReader();
  try {
    for (let read; !(read = await reader.read()).done;) yield read.value;
  } finally {
    reader.cancel().catch(() => {});
  }
}
