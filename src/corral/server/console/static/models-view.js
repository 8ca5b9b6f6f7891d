// Sizing a model before its pull, and the models that are stored.

import { call } from "./api.js";
import { byId, h, patch } from "./dom.js";
import { pulls, startPull, suggestions } from "./pulls-view.js";
import { mayManage, messageOf, refresh, workerOf } from "./server.js";
import { changed, state } from "./state.js";
import { action, bar, bytes, card, count, problem, quiet } from "./widgets.js";

export function draw() {
  const { models, link } = state;
  const offered = suggestions();
  byId("adding").hidden = !mayManage();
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
  const about = [
    h("strong", null, name),
    (loaded || !canRun) && h("span", { class: "tag" }, loaded || "damaged"),
    canRun && quiet(size, quantisation, bytes(size_bytes), abilities.join(", ")),
    worker && quiet(`Runs on: ${worker.device}`),
    worker?.slowdown && h("p", { class: "warning" }, worker.slowdown),
    model.problem && h("p", { class: "fault" }, model.problem),
  ];
  const remove = async () => confirm(`Remove ${name}?`) && call("api/delete", { model: name }, { method: "DELETE" });
  const actions = [
    canRun && !worker?.own && action("Load", name, () => call("models/load", { model: name })),
    mayManage() && worker?.own && action("Unload", name, () => call("api/generate", { model: name, keep_alive: 0 })),
    mayManage() && model.problem && model.can_pull && action("Pull again", name, () => startPull(name), { key: "pull" }),
    mayManage() && model.can_remove && action("Remove", name, remove, { key: "remove" }),
  ];
  return card(name, about, !state.isCluster && actions);
}

function fitView(check) {
  const { reference, fit, error, tag = "" } = check;
  if (error) return problem(error);
  if (!fit) return quiet(`Reading the header of ${reference}…`);
  const name = tag ? `${fit.model.replace(/:[^/]*$/, "")}:${tag}` : fit.model;
  const { fits, reason, slots, context, devices } = tag ? fit.quantisations[tag] : fit;
  const plan = `${name} fits: ${count(slots, "slot")}, with a context of ${count(context, "token")}.`;
  const pull = async () => {
    await startPull(name);
    if (state.fit === check) changed({ fit: null });
  };
  // What does not fit now may once other programs have closed. The server refuses what never could.
  return h(
    "div",
    { class: "card" },
    h("p", { class: !fits && "fault" }, reason ?? plan),
    devices.map(deviceView),
    h("div", { class: "row" }, quantisations(check), action("Pull", name, pull, { class: fits && "primary" })),
  );
}

function quantisations(check) {
  const option = ([tag, { fits, ram_bytes, vram_bytes }]) =>
    h("option", { key: tag, value: tag }, `${tag}: ${fits ? `takes ${bytes(ram_bytes + vram_bytes)}` : "does not fit"}`);
  const onchange = ({ target }) => changed({ fit: Object.assign(check, { tag: target.value }) });
  const options = Object.entries(check.fit.quantisations).map(option);
  const usual = h("option", { value: "" }, "Default quantisation");
  return options.length > 1 && h("select", { "aria-label": "Quantisation", onchange }, usual, options);
}

function deviceView({ name, free_bytes, weights_bytes, kv_bytes, compute_bytes, snapshot_bytes }) {
  const uses = { weights: weights_bytes, "KV cache": kv_bytes, compute: compute_bytes, "prefix cache": snapshot_bytes };
  const total = Object.values(uses).reduce((sum, part) => sum + part);
  const parts = Object.entries(uses).map(([use, amount]) => amount && `${use} ${bytes(amount)}`);
  return [
    bar(Object.values(uses), Math.max(total, free_bytes)),
    quiet(`${name}: ${bytes(total)} of the ${bytes(free_bytes)} that is free`),
    quiet(...parts),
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
