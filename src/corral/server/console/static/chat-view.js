// What surrounds the messages: the choice of model, the settings and the message box.

import { attach } from "./attachments.js";
import { attachmentsOf, cannotReason, isImage, modelOf, runOf, sees, update } from "./chats.js";
import { byId, h, patch } from "./dom.js";
import { setEdit, setText, textOf } from "./drafts.js";
import * as list from "./list-view.js";
import * as log from "./log-view.js";
import { send, stop } from "./replies.js";
import { chatModels, workerOf } from "./server.js";
import { changed, chatFault, state } from "./state.js";
import { problem, quiet, removable } from "./widgets.js";

const [input, picker, settings] = ["message", "model", "settings"].map(byId);
let shownOptions = null;
// A keyboard on a screen has no Shift-Enter, and covers the reply while the box has the focus.
const isTouched = () => matchMedia("(pointer: coarse)").matches;

// Where the focus goes when its control has gone. On a phone, the box would bring up the keyboard.
export const restingPlaces = () => (isTouched() ? [byId("log")] : [input]);

export function draw() {
  const { chat } = state;
  const model = modelOf(chat);
  drawPicker(model);
  drawSettings();
  drawComposer(model);
  list.draw();
  log.draw();
  byId("drop").hidden = !state.isDragging;
}

function drawPicker(model) {
  const names = chatModels().map(({ name }) => name);
  // A phone has room for only the start of a name, which would be its owner.
  const short = (name) => name.split("/").at(-1);
  const labelOf = (name) => (names.filter((other) => short(other) === short(name)).length > 1 ? name : short(name));
  const option = (value, label) => h("option", { key: value, value }, label);
  const absent = state.chat.messages.length ? `${state.chat.model} (not here)` : "No model";
  patch(picker, !model && option("", state.link === "connecting" ? "…" : absent), names.map((name) => option(name, labelOf(name))));
  if (picker.value !== (model?.name ?? "")) picker.value = model?.name ?? "";
}

function drawSettings() {
  settings.hidden = !state.showsSettings;
  byId("show-settings").ariaExpanded = String(state.showsSettings);
  // The form is left alone while its own values are the chat's, so that "0." can become "0.5".
  if (shownOptions === state.chat.options) return;
  shownOptions = state.chat.options;
  for (const field of settings.elements) field.value = shownOptions[field.name] ?? "";
}

function readSettings() {
  const read = { system: String, reasoning: (value) => value === "true" };
  const given = [...new FormData(settings)].filter(([, value]) => value !== "");
  shownOptions = Object.fromEntries(given.map(([name, value]) => [name, (read[name] ?? Number)(value)]));
  update(state.chat, { options: shownOptions, isSetUp: true });
}

function drawComposer(model) {
  const { chat } = state;
  const attachments = attachmentsOf(chat);
  const remove = (at) => update(chat, { attachments: chat.attachments.toSpliced(at - attachments.length, 1) });
  if (input.value !== textOf(chat)) input.value = textOf(chat);
  byId("attach").title = sees(model) ? "Images, text files and PDFs" : "Text files and PDFs. This model cannot see images.";
  patch(byId("send"), runOf(chat) ? "Stop" : "Send");
  patch(byId("attachments"), removable(attachments, remove));
  const slowdown = workerOf(model?.name)?.slowdown;
  const unread = [...settings.elements].find(({ validity }) => validity.badInput);
  patch(
    byId("chat-notes"),
    problem(state.chatFaults.get(chat.id)),
    state.attaching.has(chat.id) && quiet("Reading the file…"),
    state.wantsModel && !model && state.link === "up" && problem("Choose a model first, or add one under Models."),
    attachments.some(isImage) && model && !sees(model) && quiet("This model cannot see images, so it will get only the text."),
    cannotReason(chat, model) && quiet("This model does not reason, so Reasoning has no effect."),
    unread && problem(`${unread.labels[0].textContent.trim()} is no number, so its default is used.`),
    slowdown && quiet(slowdown),
  );
}

input.oninput = () => setText(state.chat, input.value);
input.onpaste = ({ clipboardData }) => {
  // Text that is copied from an office program comes with a picture of itself.
  if (clipboardData.files.length && !clipboardData.types.includes("text/plain")) attach([...clipboardData.files]);
};
byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
byId("send").onclick = () => {
  if (runOf(state.chat)) stop();
  else send();
  if (!isTouched()) input.focus();
};
picker.onchange = () => {
  chatFault(state.chat, null);
  update(state.chat, { model: picker.value || state.chat.model, start: 0, isSetUp: true });
};
settings.oninput = readSettings;
settings.onsubmit = (event) => event.preventDefault();
byId("show-settings").onclick = () => changed({ showsSettings: !state.showsSettings });
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};

addEventListener("keydown", (event) => {
  if (state.view !== "chat" || event.isComposing || byId("key-dialog").open) return;
  if (event.key === "Escape") {
    const editor = event.target.closest(".editor");
    if (editor) setEdit(state.chat, editor.dataset.at);
    else if (state.renaming) changed({ renaming: null });
    else if (state.showsChats) list.showDrawer(false);
    else stop();
  } else if (event.key === "Enter" && !event.shiftKey && !isTouched() && event.target.matches("#message, .editor textarea")) {
    event.preventDefault();
    event.target.form.requestSubmit();
  }
});

// Wherever a file is dropped, the browser must not leave the page to show it.
const hasFiles = (event) => event.dataTransfer.types.includes("Files");
addEventListener("dragover", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  if (!state.isDragging) changed({ isDragging: true });
});
addEventListener("dragleave", (event) => event.relatedTarget || changed({ isDragging: false }));
addEventListener("drop", (event) => {
  if (!hasFiles(event)) return;
  event.preventDefault();
  changed({ isDragging: false });
  if (state.view === "chat") attach([...event.dataTransfer.files]);
});
