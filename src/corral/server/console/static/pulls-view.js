// The server's pulls, and the models that it suggests. Both show under Models and in an empty chat.

import { call } from "./api.js";
import { h } from "./dom.js";
import { state } from "./state.js";
import { action, bytes, card, problem, quiet } from "./widgets.js";

const JOBS = { chat: "Chat", code: "Code", quick: "Quick answers", embed: "Embeddings", rerank: "Reranking" };

export const startPull = (model) => call("_corral/pulls", { model });
const isStored = (name) => state.models.some((model) => model.name.toLowerCase() === name.toLowerCase());
const about = (name, ...parts) => [h("strong", null, name), parts];

export function pulls() {
  if (!state.status) return null;
  const listed = state.status.pulls.filter((each) => each.state !== "done" || isStored(each.model));
  const rows = listed.map(pull);
  return rows.length > 0 && h("ul", { class: "cards pulls", "aria-label": "Pulls" }, rows);
}

function pull({ reference, state: stage, update: step, model, error }) {
  const ask = (verb) => () => call(`_corral/pulls/${verb}`, { model: reference });
  if (stage === "running") {
    return card(reference, about(reference, progress(reference, step)), action("Cancel", reference, ask("cancel")));
  }
  const dismiss = action("Dismiss", reference, ask("dismiss"));
  if (stage === "done") return card(reference, about(model, quiet("It is ready.")), dismiss);
  const cut = stage === "cancelled" ? quiet("The pull was cancelled.") : problem("The server stopped during this pull.");
  const [why, again] = error ? [problem(error), "Retry"] : [cut, "Resume"];
  return card(reference, about(reference, why), action(again, reference, () => startPull(reference)), dismiss);
}

function progress(reference, step) {
  const { label = "Starting", done, total, unit } = step ?? {};
  const isMeasured = unit === "bytes" ? total > 0 : total > 1;
  const amount = unit === "bytes" ? bytes : String;
  return [
    quiet(label, isMeasured && `${amount(done)} of ${amount(total)}`),
    h("progress", { "aria-label": `Pulling ${reference}`, value: isMeasured ? done / total : null }),
  ];
}

export function suggestions() {
  if (!state.status?.may_manage) return null;
  const isPulling = (name) => state.status.pulls.some((each) => each.reference === name && each.state === "running");
  const wanted = (state.suggestions ?? []).filter(({ reference }) => !isStored(reference) && !isPulling(reference));
  // One model may be the best for several jobs.
  const rows = [...Map.groupBy(wanted, ({ reference }) => reference).values()].map(suggestion);
  return rows.length > 0 && h("ul", { class: "cards suggestions", "aria-label": "Suggested models" }, rows);
}

function suggestion(uses) {
  const [{ reference, about: words, download_bytes }] = uses;
  const jobs = h("span", { class: "tag" }, uses.map(({ job }) => JOBS[job] ?? job).join(" · "));
  return card(
    reference,
    about(reference, jobs, quiet(words, `about ${bytes(download_bytes)}`)),
    action("Pull", reference, () => startPull(reference)),
  );
}
