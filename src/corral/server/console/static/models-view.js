// Sizing a model before its pull, and the models that are stored.

import { call } from "./api.js";
import { byId, h, patch } from "./dom.js";
import { pulls, startPull, suggestions } from "./pulls-view.js";
import { messageOf, refresh, workerOf } from "./server.js";
import { changed, state } from "./state.js";
import { action, bar, bytes, count, problem, quiet } from "./widgets.js";

export function draw() {
  const { models, link, isCluster } = state;
  const offered = suggestions();
  byId("adding").hidden = isCluster;
  patch(byId("fit"), state.fit && fitView(state.fit));
  patch(byId("pulls"), pulls());
  patch(byId("stored"), models.length ? models.map(row) : link === "up" && h("li", null, quiet("Nothing yet.")));
  patch(byId("stored-title"), link === "down" ? "Stored here, when last seen" : "Stored here");
  patch(byId("suggested"), offered && [h("h2", null, "Good models for this machine"), offered]);
}

function row(model) {
  const { name, parameters, quantisation, size_bytes, abilities } = model;
  const [worker, canRun] = [workerOf(name), abilities.length > 0];
  const size = parameters < 1e9 ? `${Math.ceil(parameters / 1e6)}M` : `${(parameters / 1e9).toFixed(1)}B`;
  const loaded = worker && (worker.own ? "loaded" : "loaded by another program");
  const about = h(
    "div",
    { class: "wide" },
    h("strong", null, name),
    (loaded || !canRun) && h("span", { class: "tag" }, loaded || "damaged"),
    canRun && quiet(size, quantisation, bytes(size_bytes), abilities.join(", ")),
    worker && quiet(`Runs on: ${worker.device}`),
    worker?.slowdown && h("p", { class: "warning" }, worker.slowdown),
    model.problem && h("p", { class: "fault" }, model.problem),
  );
  const remove = async () => confirm(`Remove ${name}?`) && call("api/delete", { model: name }, { method: "DELETE" });
  const actions = [
    canRun && !worker?.own && action("Load", name, () => call("_corral/load", { model: name })),
    worker?.own && action("Unload", name, () => call("api/generate", { model: name, keep_alive: 0 })),
    model.problem && model.can_pull && action("Pull again", name, () => startPull(name), { key: "pull" }),
    model.can_remove && action("Remove", name, remove, { key: "remove" }),
  ];
  return h("li", { key: name, class: "card row" }, about, !state.isCluster && actions);
}

function fitView({ reference, fit, error }) {
  if (error) return problem(error);
  if (!fit) return quiet(`Reading the header of ${reference}…`);
  const plan = `${fit.model} fits: ${count(fit.slots, "slot")}, with a context of ${count(fit.context, "token")}.`;
  const pull = (name) => async () => {
    await startPull(name);
    if (state.fit?.fit === fit) changed({ fit: null });
  };
  const others = Object.entries(fit.quantisations).filter(([, other]) => other.fits);
  const base = fit.model.replace(/:[^/]*$/, "");
  const other = ([tag, { ram_bytes, vram_bytes }]) =>
    action(`${tag}, needs ${bytes(ram_bytes + vram_bytes)}`, `of memory: pull ${base}:${tag}`, pull(`${base}:${tag}`));
  return h(
    "div",
    { class: "card" },
    h("p", { class: !fit.fits && "fault" }, fit.reason ?? plan),
    fit.devices.map(deviceView),
    h(
      "div",
      { class: "row" },
      fit.fits && action("Pull", fit.model, pull(fit.model), { class: "primary" }),
      others.length > (fit.fits ? 1 : 0) && others.map(other),
    ),
  );
}

function deviceView({ name, free_bytes, weights_bytes, kv_bytes, compute_bytes }) {
  const parts = [weights_bytes, kv_bytes, compute_bytes];
  const [weights, kv, compute] = parts.map(bytes);
  const total = parts.reduce((sum, part) => sum + part);
  return [
    bar(parts, Math.max(total, free_bytes)),
    quiet(`${name}: ${bytes(total)} of ${bytes(free_bytes)} free`, `weights ${weights}`, `KV ${kv}`, `compute ${compute}`),
  ];
}

let checking = null;

// An answer goes into its own check, which is no longer shown if a newer one has begun.
byId("finder").onsubmit = async (event) => {
  event.preventDefault();
  checking?.abort();
  const reference = byId("reference").value.trim();
  if (!reference) return changed({ fit: { error: "Type a model's name, or paste a link to its page." } });
  const [check, { signal }] = [{ reference }, (checking = new AbortController())];
  changed({ fit: check });
  try {
    check.fit = await call("_corral/fit", { model: reference }, { signal });
  } catch (error) {
    await refresh();
    check.error = messageOf(error);
  }
  changed();
};
