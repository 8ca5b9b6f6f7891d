// Calls to the server. One that is refused for its key asks for the key, and is sent again.

import { byId } from "./dom.js";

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

async function send(path, body, { method = body ? "POST" : "GET", signal } = {}) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const options = { method, headers, signal, body: JSON.stringify(body) };
    const response = await fetch(path, options).catch((error) => {
      throw signal?.aborted ? error : new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    if (response.status !== 401) {
      const answer = await response.json().catch(() => ({}));
      throw new Error(answer.error ?? `The server answered ${response.status}.`);
    }
    await askForKey();
  }
}

export async function call(path, body, options) {
  const text = await (await send(path, body, options)).text();
  return text ? JSON.parse(text) : null;
}

export async function* stream(path, body, signal) {
  const response = await send(path, body, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    for (const item of lines.filter(Boolean).map((line) => JSON.parse(line))) {
      if (item.error) throw new Error(item.error);
      yield item;
    }
  }
}
