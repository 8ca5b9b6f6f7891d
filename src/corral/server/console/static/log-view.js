// The messages of the open chat.

import { messagesOf, modelOf, runOf, sees } from "./chats.js";
import { byId, h, patch } from "./dom.js";
import { follower } from "./following.js";
import { fetchMissing, markdown } from "./markdown.js";
import { pulls, suggestions } from "./pulls-view.js";
import { regenerate, sendEdit } from "./replies.js";
import { chatModels, mayManage, workerOf } from "./server.js";
import { changed, state } from "./state.js";
import { button, copyButton, count, problem, quiet, removableImages } from "./widgets.js";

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
    ? [h("h2", null, "Ask anything"), quiet("The model runs on the server's own hardware, and chats stay in this browser.")]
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

function question({ content, images }, at, run) {
  if (state.editing?.at === at) return editor();
  const model = modelOf(state.chat);
  const edit = async () => {
    await changed({ editing: { at, text: content, images } });
    byId("edited").focus();
  };
  return h(
    "article",
    { key: `${state.chat.id} ${at}`, class: "user", "aria-label": "You" },
    h(
      "div",
      { class: "bubble" },
      images.map((src) => h("img", { src, alt: "Attached image" })),
      content && h("p", null, content),
    ),
    images.length > 0 && model && !sees(model) && quiet("This model cannot see images, so it gets only the text."),
    h(
      "footer",
      null,
      content && copyButton("Copy message", () => content),
      !run && button("Edit", edit, { class: "small" }),
    ),
  );
}

function editor() {
  const { editing, chat } = state;
  const change = (values) => changed({ editing: Object.assign(editing, values) });
  const onsubmit = (event) => (event.preventDefault(), sendEdit());
  const oninput = ({ target }) => change({ text: target.value });
  return h(
    "form",
    { class: "card editor", onsubmit },
    removableImages(editing.images, (at) => change({ images: editing.images.toSpliced(at, 1) })),
    h("textarea", { id: "edited", "aria-label": "Edited message", value: editing.text, oninput }),
    h(
      "div",
      { class: "row" },
      h("span", { class: "quiet wide" }, `Replaces ${count(chat.messages.length - editing.at - 1, "later message")}.`),
      button("Cancel", () => changed({ editing: null })),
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
    reasoning && h("details", { open: !content }, h("summary", null, "Reasoning"), h("p", null, reasoning)),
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
