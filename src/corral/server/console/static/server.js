// Keeps the state in step with the server. No action guesses its own outcome: it asks again.

import { Unreachable, call } from "./api.js";
import { changed, fault, state } from "./state.js";

const POLL_SECONDS = 1;
const PATIENCE_SECONDS = 15;

let [asked, answered] = [0, 0];
let lastCount = null;
let isSuggesting = false;

export const chatModels = () => state.models.filter(({ abilities }) => abilities.includes("generate"));
export const mayManage = () => !state.isCluster && state.status?.may_manage !== false;
export const workerOf = (name) => state.status?.loaded.find(({ model }) => model === name);

export function sharing(worker) {
  const others = state.status.loaded.filter(({ pid, model }) => pid === worker.pid && model !== worker.model);
  return others.length > 0 && `Shares its worker and memory with ${others.map(({ model }) => model).join(", ")}`;
}

export async function follow() {
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((resolve) => setTimeout(resolve, POLL_SECONDS * 1000));
  }
}

export async function refresh() {
  const ticket = ++asked;
  const options = { seconds: PATIENCE_SECONDS };
  let [models, status, failure] = [state.models, null, null];
  try {
    // In this order, the model of a pull that is done is among the models.
    status = state.isCluster ? null : await call("_corral/status", undefined, options).catch(ifCluster);
    models = await call("_corral/models", undefined, options);
  } catch (error) {
    [status, failure] = [null, error];
  }
  if (ticket < answered) return;
  answered = ticket;
  fault("link", failure && explain(failure));
  noteRate(status);
  // What a server that has gone had worked out may not hold for the next.
  if (failure) changed({ fit: null, suggestions: null, isCluster: false });
  changed({ models, status, link: failure ? "down" : "up" });
  if (status?.may_manage && (state.view === "models" || !chatModels().length)) suggest();
}

function ifCluster(error) {
  if (error.kind !== "Unsupported") throw error;
  changed({ isCluster: true });
  return null;
}

function explain(error) {
  if (!(error instanceof Unreachable)) return error.message;
  return "Corral cannot be reached. If it has stopped, run “corral serve”. This page reconnects by itself.";
}

function noteRate(status) {
  const now = status && { tokens: status.tokens.completion, seconds: performance.now() / 1000 };
  const elapsed = now && lastCount ? now.seconds - lastCount.seconds : Infinity;
  if (elapsed < POLL_SECONDS / 2) return;
  // After a pause, the difference would be an average over all of it.
  if (elapsed > 5 * POLL_SECONDS) state.rates.fill(0);
  else state.rates = [...state.rates.slice(1), Math.max(now.tokens - lastCount.tokens, 0) / elapsed];
  lastCount = now;
}

async function suggest() {
  if (state.suggestions || isSuggesting) return;
  isSuggesting = true;
  changed({ suggestions: await call("_corral/suggestions").catch(() => []) });
  isSuggesting = false;
}

// Runs one of the user's actions, unless it is running already.
export async function act(name, work) {
  if (state.pending.has(name)) return;
  state.pending.add(name);
  changed({ outcome: null });
  fault("action", null);
  let failure = null;
  await work().catch((error) => (failure = error));
  await refresh();
  state.pending.delete(name);
  fault("action", failure && messageOf(failure));
}

// While the link is down, the banner says all that there is to say.
export function messageOf(error) {
  if (!(error instanceof Unreachable)) return error.message;
  return state.link === "down" ? null : "The connection to Corral broke. Try again.";
}
