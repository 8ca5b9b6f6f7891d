// The list of chats, and the draft of the one that is open. docs/store.md has their format.

import { chatModels } from "./server.js";
import { changed, fault, state } from "./state.js";
import * as storage from "./storage.js";

const TITLE_CHARACTERS = 60;
const draftKey = (chat) => `draft.${chat.id}`;

export const newestFirst = () => [...state.chats.values()].sort((a, b) => b.updated - a.updated);
export const runOf = (chat) => state.runs.get(chat.id);
export const messagesOf = (chat) => runOf(chat)?.messages ?? chat.messages;
export const joined = (...texts) => texts.filter(Boolean).join("\n\n");

// A chat that has begun never changes its model unasked.
export function modelOf(chat) {
  const models = chatModels();
  const chosen = models.find(({ name }) => name === chat.model);
  if (chosen || chat.messages.length) return chosen;
  // One that has no template of its own may still have been given one in the settings.
  return models.find(({ abilities }) => abilities.includes("chat")) ?? models[0];
}

export const sees = (model) => Boolean(model?.abilities.includes("vision"));

// A chat's settings outlast its model, and must not make the next one refuse every message.
export const cannotReason = (chat, model) => Boolean(chat.options.reasoning && model && !model.abilities.includes("reason"));

export function titleOf(chat) {
  const start = messagesOf(chat)[0]?.content.trim().slice(0, 4 * TITLE_CHARACTERS) ?? "";
  return chat.title || [...start.replace(/\s+/g, " ")].slice(0, TITLE_CHARACTERS).join("") || "New chat";
}

export async function load() {
  storage.onOtherTabsChange(adopt);
  for (const chat of await storage.loadChats()) state.chats.set(chat.id, chat);
  // Each tab comes back to its own chat, and a new tab to the one that was opened last.
  const last = state.chats.get(history.state?.chat ?? storage.recall("open"));
  if (last) open(last);
  else startNew();
}

function adopt(id, chat) {
  if (!chat) forget(id);
  else if (!state.chats.has(id)) state.chats.set(id, chat);
  else if (!state.runs.has(id)) Object.assign(state.chats.get(id), chat);
  changed();
}

export function update(chat, values) {
  Object.assign(chat, values);
  if (state.chats.has(chat.id)) storage.saveChat(chat);
  return changed();
}

export function open(chat) {
  storage.remember("open", chat.id);
  history.replaceState({ chat: chat.id }, "");
  const draft = runOf(chat)?.unanswered ? runOf(chat).typed : storage.recall(draftKey(chat));
  fault("chat", null);
  return changed({ chat, draft, editing: null, renaming: null, showsChats: false });
}

// It has the model and the settings of the chat before it, and the draft of any earlier blank one.
export function startNew() {
  const before = state.chat ?? newestFirst()[0];
  const chat = newestFirst().find((each) => !messagesOf(each).length) ?? blank();
  state.chats.set(chat.id, chat);
  update(chat, { model: before?.model ?? "", options: { ...before?.options }, updated: Date.now() });
  return open(chat);
}

function blank() {
  // `crypto.randomUUID` is missing from a page that is served without TLS to another machine.
  const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
  return { version: storage.FORMAT_VERSION, id, title: "", messages: [], start: 0, attachments: [] };
}

export function remove(chat) {
  forget(chat.id);
  storage.remember(draftKey(chat), "");
  storage.deleteChat(chat.id);
  changed();
}

function forget(id) {
  state.runs.get(id)?.controller.abort();
  state.chats.delete(id);
  if (state.chat?.id === id) startNew();
}

// Until a message is answered it stays in the stored draft, so that a reload gives it back.
export function setDraft(chat, text) {
  const run = runOf(chat);
  if (run) run.typed = text;
  if (state.chats.has(chat.id)) storage.remember(draftKey(chat), joined(run?.unanswered?.content, text));
  changed(chat === state.chat ? { draft: text } : {});
}

export function attachmentsOf(chat) {
  const sent = runOf(chat)?.unanswered?.images.length ?? 0;
  return chat.attachments.slice(sent);
}

// As the terminal's /save writes it, so that its /load opens it.
export function download(chat) {
  const messages = chat.messages.map(({ role, content, images, reasoning }) => ({
    role,
    content,
    ...(images?.length && { images }),
    ...(reasoning && { reasoning }),
  }));
  const { version, model, options } = chat;
  const text = JSON.stringify({ version, title: titleOf(chat), model, options, messages }, null, 2);
  const href = URL.createObjectURL(new Blob([text, "\n"], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: `${titleOf(chat)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
