// Sizing a model before its pull, and the models that are stored.

import { call } from "./api.js";
import { byId, h, patch } from "./dom.js";
import { pulls, startPull, suggestions } from "./pulls-view.js";
import { mayManage, messageOf, refresh, sharing, workerOf } from "./server.js";
import { changed, state } from "./state.js";
import { action, bar, bytes, card, count, problem, quiet } from "./widgets.js";

const WAITS = {
  Load: "Loading. If memory is short, it waits for other models to finish their requests.",
  Unload: "Unloading, once its running requests have finished.",
};

export const restingPlaces = () => [byId("reference")];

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
    worker && quiet(`Runs on: ${worker.device}`, sharing(worker)),
    Object.keys(WAITS).map((verb) => state.pending.has(`${verb} ${name}`) && h("p", { class: "quiet", role: "status" }, WAITS[verb])),
    worker?.slowdown && h("p", { class: "warning" }, worker.slowdown),
    model.problem && h("p", { class: "fault" }, model.problem),
  ];
  // Its row goes at once, so the banner tells of the rest.
  const remove = async () => {
    if (!confirm(`Remove ${name}?`)) return;
    changed({ outcome: `Removing ${name}. Its files go once its running requests have finished.` });
    const removed = await call("_corral/remove", { models: [name] }).finally(() => changed({ outcome: null }));
    changed({ outcome: `Removed ${name}.${Object.values(removed)}` });
  };
  const actions = [
    canRun && !worker?.own && action("Load", name, () => call("models/load", { model: name })),
    mayManage() && worker?.own && action("Unload", name, () => call("api/generate", { model: name, keep_alive: 0 })),
    mayManage() && model.problem && model.can_pull && action("Pull again", name, () => startPull(name), { key: "pull" }),
    mayManage() && model.can_remove && action("Remove", name, remove, { key: "remove" }),
  ];
  return card(name, about, !state.isCluster && actions);
}

function fitView(check) {
  const { reference, fit, error } = check;
  if (error) return problem(error);
  const picker = quantisations(check);
  const pull = async () => {
    await startPull(fit.model);
    if (state.fit === check) changed({ fit: null });
  };
  const plan = fit && `${fit.model} fits: ${count(fit.slots, "slot")}, with a context of ${count(fit.context, "token")}.`;
  // What does not fit now may once other programs have closed. The server refuses what never could.
  return h(
    "div",
    { class: "card" },
    h("p", { key: "verdict", class: fit && !fit.fits && "fault" }, fit ? (fit.reason ?? plan) : `Reading the header of ${reference}…`),
    fit?.download_bytes > 0 && quiet(`A download of about ${bytes(fit.download_bytes)}`),
    fit?.devices.map(deviceView),
    h("div", { class: "row" }, picker, fit && action("Pull", fit.model, pull, { class: fit.fits && "primary", key: "pull" })),
  );
}

// The list's figures are scaled from one header, so a choice is checked again with its own.
function quantisations({ first }) {
  const option = ([tag, { ram_bytes, vram_bytes }]) => h("option", { key: tag, value: tag }, `${tag}: about ${bytes(ram_bytes + vram_bytes)}`);
  const onchange = ({ target: { value } }) => check(value ? `${first.model.replace(/:[^/]*$/, "")}:${value}` : first.model, first);
  const options = Object.entries(first?.quantisations ?? {}).map(option);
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
async function check(reference, first) {
  checking?.abort();
  const [own, { signal }] = [{ reference, first }, (checking = new AbortController())];
  changed({ fit: own });
  try {
    own.fit = await call("_corral/fit", { model: reference }, { signal });
    own.first ??= own.fit;
  } catch (error) {
    await refresh();
    own.error = messageOf(error);
  }
  changed();
}

byId("finder").onsubmit = (event) => {
  event.preventDefault();
  const reference = byId("reference").value.trim();
  if (reference) return void check(reference);
  checking?.abort();
  changed({ fit: { error: "Type a model's name, or paste a link to its page." } });
};
