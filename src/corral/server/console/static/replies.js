// Asking for a reply. A chat changes only once the model has begun to answer, so a request that
// fails or is stopped before then leaves all as it was, with the message back where it was typed.

import { Unreachable, stream } from "./api.js";
import { attachedTo, cannotReason, contentOf, modelOf, runOf, sees, update, withAttachments } from "./chats.js";
import { editsOf, joined, setEdits, setText, textOf } from "./drafts.js";
import { noteBlocks } from "./markdown.js";
import { messageOf, refresh } from "./server.js";
import { changed, chatFault, state } from "./state.js";

const SAVE_SECONDS = 1;

export const stop = () => runOf(state.chat)?.controller.abort();

export async function send() {
  const { chat } = state;
  // A file that is still being read goes along. If it cannot be, the message waits in its box.
  if (state.attaching.has(chat.id) && !(await state.attaching.get(chat.id))) return;
  const content = textOf(chat).replace(/^\s*\n/, "").trimEnd();
  const message = withAttachments({ role: "user", content }, chat.attachments);
  if (content || chat.attachments.length) ask(chat, [...chat.messages, message], { unanswered: message });
}

export const regenerate = () => ask(state.chat, state.chat.messages.slice(0, -1), {});

export function sendEdit(at) {
  const { chat } = state;
  const { text, kept } = editsOf(chat)[at];
  const attachments = attachedTo(chat.messages[at]).filter((_, place) => kept.includes(place));
  const message = withAttachments({ role: "user", content: text.trimEnd() }, attachments);
  if (message.content || attachments.length) ask(chat, [...chat.messages.slice(0, at), message], { edited: at });
}

// The last of `asked` is `unanswered` if it came from the message box, or else may be `edited`.
async function ask(chat, asked, { unanswered = null, edited = null }) {
  if (runOf(chat)) return;
  const model = modelOf(chat);
  if (!model) return changed({ wantsModel: true });
  const reply = { role: "assistant", content: "", reasoning: "", model: model.name, ending: null };
  // An edit may have made the whole chat fit again.
  const start = chat.model === model.name && edited === null ? chat.start : 0;
  const run = { messages: [...asked, reply], reply, start, unanswered, edited, controller: new AbortController() };
  state.runs.set(chat.id, run);
  if (unanswered) setText(chat, "");
  changed({ wantsModel: false });
  chatFault(chat, null);

  const failure = await alone(chat, () => answer(chat, run, model)).catch((error) => error);
  const isStopped = run.controller.signal.aborted;
  if (failure && !isStopped) await refresh();
  state.runs.delete(chat.id);
  if (run.hasBegun) {
    const error = failure instanceof Unreachable ? "The connection to Corral broke." : failure?.message;
    reply.ending ??= isStopped ? { reason: "stopped" } : { reason: "failed", error };
    update(chat, { messages: run.messages, updated: Date.now() });
  } else {
    setText(chat, joined(unanswered?.content, textOf(chat)));
    if (failure && !isStopped) chatFault(chat, messageOf(failure));
  }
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
      update(chat, { messages: run.messages });
    }
    changed();
  }
  if (!reply.ending) throw new Unreachable();
}

function begin(chat, run) {
  const { messages, start, reply, unanswered, edited } = run;
  const attachments = unanswered && { attachments: chat.attachments.slice(attachedTo(unanswered).length) };
  const model = chat.model !== modelOf(chat)?.name && { model: modelOf(chat)?.name ?? reply.model };
  Object.assign(run, { hasBegun: true, unanswered: null });
  update(chat, { messages, start, ...attachments, ...model, updated: Date.now() });
  setText(chat, textOf(chat));
  if (edited !== null) setEdits(chat, Object.fromEntries(Object.entries(editsOf(chat)).filter(([at]) => at < edited)));
}

function promptOf({ messages, start }, model) {
  return messages.slice(start, -1).flatMap((message) => {
    const [{ role, images = [] }, content] = [message, contentOf(message)];
    if (role === "assistant") return content ? [{ role, content }] : [];
    return sees(model) ? [{ role, content, images }] : [{ role, content: content || "(An image)" }];
  });
}

function endingOf({ finish_reason, usage, timings }, options) {
  const isAtLimit = usage.completion_tokens >= options.max_tokens;
  const reason = finish_reason !== "length" ? "done" : isAtLimit ? "max_tokens" : "length";
  return { reason, usage, seconds: timings.generation_seconds };
}
