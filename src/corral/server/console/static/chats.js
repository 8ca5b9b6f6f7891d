// The list of chats. docs/store.md has their format.

import { discardDraft, textOf } from "./drafts.js";
import { chatModels } from "./server.js";
import { changed, state } from "./state.js";
import * as storage from "./storage.js";

const TITLE_CHARACTERS = 60;
const BLANK_DAYS = 30;

export const newestFirst = () => [...state.chats.values()].sort((a, b) => b.updated - a.updated);
export const runOf = (chat) => state.runs.get(chat.id);
export const messagesOf = (chat) => runOf(chat)?.messages ?? chat.messages;
export const isBlank = (chat) => !messagesOf(chat).length && !textOf(chat) && !chat.attachments.length;
// An attachment is an image's data URL, or a file's `name` and `data`.
export const isImage = (attachment) => typeof attachment === "string";
export const attachedTo = ({ images = [], files = [] }) => [...files, ...images];

export function withAttachments(message, attachments) {
  return { ...message, images: attachments.filter(isImage), files: attachments.filter((each) => !isImage(each)) };
}

// In the shape that the server and the terminal read.
export function contentOf({ content, files = [] }) {
  const parts = files.map(({ name, data }) => ({ type: "file", file: { filename: name, file_data: data } }));
  return parts.length ? [...parts, { type: "text", text: content }] : content;
}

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
  const [first] = messagesOf(chat);
  const start = (first ? first.content || first.files?.[0]?.name || "" : textOf(chat)).trim().slice(0, 4 * TITLE_CHARACTERS);
  return chat.title || [...start.replace(/\s+/g, " ")].slice(0, TITLE_CHARACTERS).join("") || "New chat";
}

export async function load() {
  storage.onOtherTabsChange(adopt);
  for (const chat of await storage.loadChats()) state.chats.set(chat.id, chat);
  // Each tab comes back to its own chat, and a new tab to the one that was opened last. One that
  // has not begun stays its own tab's, and is in the list if it holds anything.
  const [own, last] = [history.state?.chat, storage.recall("open")].map((id) => state.chats.get(id));
  if (own || last?.messages.length) open(own ?? last);
  else startNew(last);
  const oldest = Date.now() - BLANK_DAYS * 86_400_000;
  newestFirst().filter((chat) => isBlank(chat) && chat.updated < oldest && chat !== state.chat).forEach(remove);
}

function adopt(id, chat, fields) {
  const known = state.chats.get(id);
  if (!chat) forget(id);
  else if (!known) state.chats.set(id, chat);
  else for (const field of fields) known[field] = chat[field];
  changed();
}

export function update(chat, values) {
  Object.assign(chat, values);
  if (state.chats.has(chat.id)) storage.saveFields(chat.id, values);
  return changed();
}

export function open(chat) {
  storage.remember("open", chat.id);
  // The tab's own new chat waits, as it was left, for the next "New chat".
  if (!chat.messages.length) sessionStorage.setItem("new", chat.id);
  history.replaceState({ chat: chat.id }, "");
  return changed({ chat, renaming: null, showsChats: false });
}

// Until the user sets it up, it has the model and the settings of the chat before it.
export function startNew(before = state.chat ?? newestFirst()[0]) {
  const inherited = { model: before?.model ?? "", options: { ...before?.options }, updated: Date.now() };
  let chat = state.chats.get(sessionStorage.getItem("new"));
  if (!chat || messagesOf(chat).length) {
    state.chats.set((chat = { ...blank(), ...inherited }).id, chat);
    storage.saveChat(chat);
  } else if (!chat.isSetUp && isBlank(chat)) update(chat, inherited);
  return open(chat);
}

function blank() {
  // `crypto.randomUUID` is missing from a page that is served without TLS to another machine.
  const id = crypto.getRandomValues(new Uint32Array(4)).join("-");
  return { version: storage.FORMAT_VERSION, id, title: "", messages: [], start: 0, attachments: [] };
}

export function remove(chat) {
  forget(chat.id);
  discardDraft(chat);
  storage.deleteChat(chat.id);
  changed();
}

function forget(id) {
  state.runs.get(id)?.controller.abort();
  state.chats.delete(id);
  if (state.chat?.id === id) startNew();
}

// Those of a message that waits for its answer stay stored, as its text does.
export const attachmentsOf = (chat) => chat.attachments.slice(attachedTo(runOf(chat)?.unanswered ?? {}).length);

// As the terminal's /save writes it, so that its /load opens it.
export function download(chat) {
  const messages = chat.messages.map(({ role, content, images, files, reasoning }) => ({
    role,
    content: contentOf({ content, files }),
    ...(images?.length && { images }),
    ...(reasoning && { reasoning }),
  }));
  const { version, model, options } = chat;
  const text = JSON.stringify({ version, title: titleOf(chat), model, options, messages }, null, 2);
  const href = URL.createObjectURL(new Blob([text, "\n"], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href, download: `${titleOf(chat)}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
