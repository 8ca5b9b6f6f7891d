// Asking for a reply. A chat changes only once the model has begun to answer, so a request that
// fails or is stopped before then leaves all as it was, with the message back where it was typed.

import { Unreachable, stream } from "./api.js";
import { cannotReason, joined, modelOf, runOf, sees, setDraft, update } from "./chats.js";
import { noteBlocks } from "./markdown.js";
import { messageOf, refresh } from "./server.js";
import { changed, fault, state } from "./state.js";

const SAVE_SECONDS = 1;

export const stop = () => runOf(state.chat)?.controller.abort();

export function send() {
  const { chat, draft } = state;
  const message = { role: "user", content: draft.replace(/^\s*\n/, "").trimEnd(), images: chat.attachments };
  if (message.content || message.images.length) ask(chat, [...chat.messages, message], message);
}

export const regenerate = () => ask(state.chat, state.chat.messages.slice(0, -1));

export async function sendEdit() {
  const { chat, editing } = state;
  const message = { ...chat.messages[editing.at], content: editing.text.trimEnd(), images: editing.images };
  if (!message.content && !message.images.length) return;
  changed({ editing: null });
  const isAnswered = await ask(chat, [...chat.messages.slice(0, editing.at), message]);
  if (!isAnswered && state.chat === chat) changed({ editing });
}

// `unanswered` is the last of `asked`, if it came from the message box.
async function ask(chat, asked, unanswered = null) {
  if (runOf(chat)) return false;
  const model = modelOf(chat);
  if (!model) {
    changed({ wantsModel: true });
    return false;
  }
  const reply = { role: "assistant", content: "", reasoning: "", model: model.name, ending: null };
  const start = chat.model === model.name && chat.start < asked.length ? chat.start : 0;
  const run = { messages: [...asked, reply], reply, start, unanswered, controller: new AbortController() };
  state.runs.set(chat.id, run);
  setDraft(chat, unanswered ? "" : state.draft);
  changed({ editing: null, wantsModel: false });
  fault("chat", null);

  const failure = await alone(chat, () => answer(chat, run, model)).catch((error) => error);
  const isStopped = run.controller.signal.aborted;
  if (failure && !isStopped) await refresh();
  state.runs.delete(chat.id);
  if (run.hasBegun) {
    const error = failure instanceof Unreachable ? "The connection to Corral broke." : failure?.message;
    reply.ending ??= isStopped ? { reason: "stopped" } : { reason: "failed", error };
    update(chat, { updated: Date.now() });
  } else {
    setDraft(chat, joined(unanswered?.content, run.typed));
    if (failure && !isStopped && state.chat === chat) fault("chat", messageOf(failure));
  }
  return run.hasBegun;
}

// Two tabs that wrote to one chat at once would each save over the other. Only a page on this
// machine, or with TLS, has locks.
function alone(chat, work) {
  const busy = new Error("Another tab is writing a reply in this chat. Wait for it, or start a new chat.");
  const run = (lock) => (lock ? work() : Promise.reject(busy));
  return navigator.locks?.request(`corral.${chat.id}`, { ifAvailable: true }, run) ?? work();
}

// Leaves out the older half of the chat for as long as it is too long. Cutting that much at once
// lets the next many replies share their prefix.
async function answer(chat, run, model) {
  for (;;) {
    try {
      return await receive(chat, run, model);
    } catch (error) {
      const isTooLong = error.kind === "PromptTooLong" || error.status === 413;
      const starts = run.messages.flatMap(({ role }, at) => (role === "user" && at > run.start ? [at] : []));
      if (!isTooLong || run.hasBegun || !starts.length) throw error;
      run.start = starts[Math.floor((starts.length - 1) / 2)];
      changed();
    }
  }
}

async function receive(chat, run, model) {
  const { reply } = run;
  const options = { ...chat.options, ...(cannotReason(chat, model) && { reasoning: undefined }) };
  const body = { model: model.name, messages: promptOf(run, model), options };
  let [blocks, saved] = [[], performance.now()];
  for await (const frame of stream("_corral/chat", body, run.controller.signal)) {
    if (frame.notices) {
      reply.notices = [...(reply.notices ?? []), ...frame.notices];
      continue;
    }
    run.readShare = frame.read_share ?? run.readShare;
    reply.content += frame.text;
    reply.reasoning += frame.reasoning;
    blocks = [...blocks.slice(0, frame.kept), ...frame.blocks];
    noteBlocks(reply, blocks);
    if (frame.finish_reason) reply.ending = endingOf(frame, options);
    if (!run.hasBegun && (reply.content || reply.reasoning || reply.ending)) begin(chat, run);
    if (run.hasBegun && performance.now() - saved > SAVE_SECONDS * 1000) {
      saved = performance.now();
      update(chat, {});
    }
    changed();
  }
  if (!reply.ending) throw new Unreachable();
}

function begin(chat, run) {
  const attachments = chat.attachments.slice(run.unanswered?.images.length ?? 0);
  Object.assign(run, { hasBegun: true, unanswered: null });
  const { messages, start, reply } = run;
  update(chat, { messages, start, attachments, model: modelOf(chat)?.name ?? reply.model, updated: Date.now() });
  setDraft(chat, run.typed);
}

function promptOf({ messages, start }, model) {
  return messages.slice(start, -1).flatMap(({ role, content, images = [] }) => {
    if (role === "assistant") return content ? [{ role, content }] : [];
    return sees(model) ? [{ role, content, images }] : [{ role, content: content || "(An image)" }];
  });
}

function endingOf({ finish_reason, usage, timings }, options) {
  const isAtLimit = usage.completion_tokens >= options.max_tokens;
  const reason = finish_reason !== "length" ? "done" : isAtLimit ? "max_tokens" : "length";
  return { reason, usage, seconds: timings.generation_seconds };
}
