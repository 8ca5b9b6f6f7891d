// The messages of the open chat.

import { attachedTo, messagesOf, modelOf, runOf, sees } from "./chats.js";
import { byId, h, patch } from "./dom.js";
import { editsOf, setEdit } from "./drafts.js";
import { follower } from "./following.js";
import { fetchMissing, markdown } from "./markdown.js";
import { pulls, suggestions } from "./pulls-view.js";
import { regenerate, sendEdit } from "./replies.js";
import { chatModels, mayManage, workerOf } from "./server.js";
import { state } from "./state.js";
import { attached, button, copyButton, count, problem, quiet, removable } from "./widgets.js";

const ENDINGS = {
  stopped: "Stopped",
  max_tokens: "Cut at Max tokens",
  length: "Cut at the model's limit",
};

const following = follower(byId("log"), byId("messages"), () => state.chat && messagesOf(state.chat).length > 0);
let last = {};

export function draw() {
  const { chat } = state;
  const [run, messages] = [runOf(chat), messagesOf(chat)];
  const { start } = run ?? chat;
  const views = messages.map((message, at) => [
    at > 0 && at === start && h("p", { class: "cut" }, "The chat outgrew the model's context, so it no longer sees the messages above."),
    message.role === "user" ? question(message, at, run) : reply(message, at, run),
  ]);
  // A pull that begins in an empty chat is listed at its top.
  const subject = messages.length ? run : state.status?.pulls[0]?.reference;
  const isNew = chat !== last.chat || (subject && subject !== last.subject);
  last = { chat, subject };
  const change = () => patch(byId("messages"), messages.length ? views : welcome());
  following(change, isNew && (messages.length ? "end" : "start"));
  fetchMissing(messages);
}

function welcome() {
  if (state.link === "connecting") return null;
  const parts = chatModels().length
    ? [h("h2", null, "Ask anything"), quiet("The model runs on the server's own hardware, and chats stay in this browser."), quiet(attachable())]
    : [
        h("h2", null, "There is no chat model yet"),
        mayManage()
          ? h("p", { class: "quiet" }, "Pull one that suits this machine, or add any other under ", h("a", { href: "#models" }, "Models"), ".")
          : quiet("The server's owner can add one."),
        pulls(),
        suggestions(),
      ];
  return h("div", { class: "welcome" }, parts);
}

const attachable = () =>
  sees(modelOf(state.chat)) ? "Attach images, text files and PDFs." : "Attach text files and PDFs. This model cannot see images.";

function question(message, at, run) {
  const { chat } = state;
  if (editsOf(chat)[at] && at < chat.messages.length && at !== run?.edited) return editor(at, run);
  const [{ content, images }, model] = [message, modelOf(chat)];
  const edit = async () => {
    await setEdit(chat, at, { text: content, kept: [...attachedTo(message).keys()] });
    const box = document.querySelector(`.editor[data-at="${at}"] textarea`);
    box.focus();
    box.selectionStart = box.value.length;
  };
  return h(
    "article",
    { key: `${chat.id} ${at}`, class: "user", "aria-label": "You" },
    h("div", { class: "bubble" }, attachedTo(message).map(attached), content && h("p", { dir: "auto" }, content)),
    images.length > 0 && model && !sees(model) && quiet("This model cannot see images, so it gets only the text."),
    h(
      "footer",
      null,
      content && copyButton("Copy message", () => content),
      !run && button("Edit", edit, { class: "small" }),
    ),
  );
}

function editor(at, run) {
  const { chat } = state;
  const [{ text, kept }, attachments] = [editsOf(chat)[at], attachedTo(chat.messages[at])];
  const onsubmit = (event) => (event.preventDefault(), sendEdit(at));
  const oninput = ({ target }) => setEdit(chat, at, { text: target.value, kept });
  const remove = (place) => setEdit(chat, at, { text, kept: kept.toSpliced(place, 1) });
  const effect = `Replaces ${count(chat.messages.length - at - 1, "later message")}.`;
  return h(
    "form",
    { key: `${chat.id} ${at}`, class: "card editor", "data-at": at, onsubmit },
    removable(kept.map((place) => attachments[place]).filter(Boolean), remove),
    h("textarea", { "aria-label": "Edited message", dir: "auto", value: text, oninput }),
    h(
      "div",
      { class: "row" },
      h("span", { class: "quiet wide" }, run ? "It can be sent once the reply has ended." : effect),
      button("Cancel", () => setEdit(chat, at)),
      h("button", { class: "primary" }, "Send again"),
    ),
  );
}

function reply(message, at, run) {
  const { content, reasoning, ending, model, notices } = message;
  const isRunning = run?.reply === message;
  const isLast = at === state.chat.messages.length - 1;
  return h(
    "article",
    { key: `${state.chat.id} ${at}`, class: "assistant", "aria-label": model, "aria-busy": String(isRunning) },
    reasoning && h("details", { open: !content }, h("summary", null, "Reasoning"), h("p", { dir: "auto" }, reasoning)),
    h("div", { class: "prose" }, content && markdown(message)),
    isRunning && !content && !reasoning && quiet(waiting(run)),
    notices?.map((notice) => h("p", { class: "quiet warning" }, notice)),
    problem(ending?.error),
    !isRunning &&
      h(
        "footer",
        null,
        content && copyButton("Copy reply", () => content),
        isLast && !run && button("Regenerate", regenerate, { class: "small" }),
        quiet(model !== state.chat.model && model, ...describe(ending)),
      ),
  );
}

function waiting({ readShare, reply }) {
  if (readShare !== undefined) return `Reading the chat… ${Math.floor(100 * readShare)}%`;
  return state.status && !workerOf(reply.model)?.own ? "Loading the model…" : "Waiting for the model…";
}

function describe(ending) {
  if (!ending) return ["Unfinished"];
  const { reason, usage, seconds } = ending;
  if (!usage) return [ENDINGS[reason]];
  const written = usage.completion_tokens;
  return [
    ENDINGS[reason],
    count(written, "token"),
    written > 1 && seconds > 0 && `${((written - 1) / seconds).toFixed(0)} tokens/s`,
    `${usage.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
  ];
}
