// What the server is doing now. With no status, it shows no figures.

import { byId, h, patch } from "./dom.js";
import { sharing } from "./server.js";
import { state } from "./state.js";
import { bar, bytes, count, problem, quiet } from "./widgets.js";

export function draw() {
  const { status, rates } = state;
  const values = status ? figures(status) : {};
  for (const id of ["rate", "slots", "queue", "hits"]) patch(byId(id), values[id] ?? "–");
  const top = Math.max(...rates, 1);
  const points = status ? rates.map((rate, at) => `${at},${20 - (20 * rate) / top}`) : [];
  patch(byId("peak"), status && `peak ${Math.max(...rates).toFixed(0)}`);
  byId("trend").setAttribute("points", points.join(" "));
  patch(byId("troubles"), status?.troubles.map(problem));
  patch(byId("memory"), status ? memory(status) : unknown());
  patch(byId("loaded"), status?.loaded.map((model) => row(model, status.ram.total_bytes)));
  patch(byId("notices"), status ? notices(status) : h("li", null, quiet(unknown())));
}

const unknown = () => (state.isCluster ? "A cluster's figures are in Ray's dashboard." : "Not known at present.");

function figures({ loaded, queued, tokens }) {
  // Models may share a worker.
  const workers = [...new Map(loaded.filter(({ own }) => own).map((model) => [model.pid, model])).values()];
  const sum = (key) => workers.reduce((total, model) => total + model[key], 0);
  return {
    rate: state.rates.at(-1).toFixed(0),
    slots: `${sum("busy_slots")} of ${sum("slots")}`,
    queue: String(queued),
    hits: tokens.prompt ? `${Math.round((100 * tokens.cached) / tokens.prompt)}%` : null,
  };
}

function memory({ loaded, ram }) {
  const free = `${bytes(ram.free_bytes)} of ${bytes(ram.total_bytes)} of RAM is free.`;
  return loaded.length ? free : `No model is loaded. ${free}`;
}

function row({ model, pid, own, used_bytes, ram_bytes, vram_bytes, context, slots, busy_slots, device, slowdown }, total) {
  return h(
    "li",
    { key: `${model} ${pid}`, class: "card" },
    h("strong", null, model),
    !own && h("span", { class: "tag" }, "loaded by another program"),
    bar([ram_bytes], total),
    quiet(
      `Runs on: ${device}`,
      `${bytes(used_bytes)} of RAM, at most ${bytes(ram_bytes)}`,
      vram_bytes && `${bytes(vram_bytes)} on GPU`,
      `${busy_slots} of ${slots} slots busy`,
      `a context of ${count(context, "token")}`,
    ),
    sharing({ model, pid }) && quiet(sharing({ model, pid })),
    slowdown && h("p", { class: "warning" }, slowdown),
  );
}

function notices({ notices }) {
  if (!notices.length) return h("li", null, quiet("None. When an app asks for something that Corral cannot honour, it is listed here."));
  return notices.map(({ message, route, count: times, last_seen }) =>
    h(
      "li",
      { key: `${route} ${message}`, class: "card" },
      message,
      quiet(route, count(times, "time"), `last on ${new Date(last_seen * 1000).toLocaleString()}`),
    ),
  );
}
