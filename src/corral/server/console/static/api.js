// Calls to the server. One that is refused for its key asks for the key, and is sent again.

import { byId } from "./dom.js";

export class Unreachable extends Error {}

export class Refusal extends Error {
  constructor({ error, kind }, status) {
    super(error?.message ?? error ?? `The server answered ${status}.`);
    Object.assign(this, { kind, status });
  }
}

let asking = null;

function askForKey() {
  asking ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    byId("key-fault").hidden = !sessionStorage.getItem("key");
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      sessionStorage.setItem("key", byId("key").value.trim());
      event.target.reset();
      dialog.close();
    };
    dialog.onclose = () => {
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

function unreachable() {
  throw new Unreachable();
}

async function send(path, body, { method = body ? "POST" : "GET", signal, seconds } = {}) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const limit = seconds ? AbortSignal.timeout(seconds * 1000) : signal;
    const options = { method, headers, signal: limit, body: JSON.stringify(body, wellFormed) };
    const response = await fetch(path, options).catch(unreachable);
    if (response.ok) return response;
    if (response.status !== 401) {
      const answer = await response.json().catch(() => null);
      // Corral's own errors are JSON, so this is a proxy that has lost it.
      if (!answer && response.status >= 502) unreachable();
      throw new Refusal(answer ?? {}, response.status);
    }
    if (key === sessionStorage.getItem("key")) await askForKey();
  }
}

// Half of an emoji in one message would have the server refuse every later one.
const wellFormed = (_, value) => value?.toWellFormed?.() ?? value;

export async function call(path, body, options) {
  const text = await (await send(path, body, options)).text().catch(unreachable);
  return text ? JSON.parse(text) : null;
}

export async function* stream(path, body, signal) {
  const response = await send(path, body, { signal });
  const notices = response.headers.get("x-corral-notices");
  if (notices) yield { notices: JSON.parse(notices) };
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { done, value } = await reader.read().catch(unreachable);
    if (done) return;
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const item of lines.filter(Boolean).map((line) => JSON.parse(line))) {
      if (item.error) throw new Refusal(item);
      yield item;
    }
  }
}
