import { call } from "./api.js";
import { bar, byId, bytes, element, quiet } from "./dom.js";

export const refreshSeconds = 1;
const rates = Array(60).fill(0);
let last = null;

export async function refresh() {
  const { loaded, queued, tokens, ram } = await call("_corral/status");
  const now = { written: tokens.completion, seconds: performance.now() / 1000 };
  const elapsed = now.seconds - (last?.seconds ?? -Infinity);
  // After a pause, the difference would be an average over all of it.
  rates.push(elapsed < 5 ? Math.max(now.written - last.written, 0) / elapsed : 0);
  rates.shift();
  last = now;

  // Models may share a worker.
  const workers = [...new Map(loaded.map((model) => [model.pid, model])).values()];
  const sum = (key) => workers.reduce((total, model) => total + model[key], 0);
  const top = Math.max(...rates, 1);
  byId("rate").textContent = rates.at(-1).toFixed(0);
  byId("slots").textContent = `${sum("busy_slots")} of ${sum("slots")}`;
  byId("queue").textContent = queued;
  byId("hits").textContent = tokens.prompt ? `${Math.round((100 * tokens.cached) / tokens.prompt)}%` : "–";
  byId("trend").setAttribute("points", rates.map((rate, at) => `${at},${20 - (20 * rate) / top}`).join(" "));
  byId("memory").textContent =
    `${loaded.length ? "" : "No model is loaded. "}${bytes(ram.free_bytes)} of ${bytes(ram.total_bytes)} of RAM is free.`;
  byId("loaded").replaceChildren(...loaded.map((model) => row(model, ram.total_bytes)));
}

function row({ model, ram_bytes, vram_bytes, context, slots, busy_slots, device, slowdown }, total) {
  const facts = [
    `Runs on: ${device}`,
    `${bytes(ram_bytes)} of RAM`,
    vram_bytes && `${bytes(vram_bytes)} on GPU`,
    `${busy_slots} of ${slots} slots busy`,
    `a context of ${context.toLocaleString()} tokens`,
  ];
  const parts = [bar([ram_bytes], total), quiet(facts.filter(Boolean).join(" · "))];
  if (slowdown) parts.push(element("p", { role: "status" }, slowdown));
  return element("li", { className: "card" }, element("strong", {}, model), ...parts);
}
