// Chats in the browser's database. Drafts change at each key and must outlast an instant reload,
// so they are in localStorage, which writes at once.

import { fault } from "./state.js";

export const FORMAT_VERSION = 1;

const tabs = new BroadcastChannel("corral.chats");
let opening = null;

function outcome(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function open() {
  const request = indexedDB.open("corral", 1);
  request.onupgradeneeded = () => request.result.createObjectStore("chats", { keyPath: "id" });
  return outcome(request);
}

function report(error) {
  const advice = "Export the chats that you need, then make room or allow this site to store data.";
  fault("storage", `This browser is not keeping your chats (${error?.name}). ${advice}`);
}

async function read(query) {
  try {
    const chats = (await (opening ??= open())).transaction("chats").objectStore("chats");
    const found = await outcome(chats.getAll(query));
    const known = found.filter(({ version }) => version <= FORMAT_VERSION);
    if (known.length < found.length) fault("newer", "Some chats were saved by a newer Corral. Upgrade to open them.");
    return known;
  } catch (error) {
    report(error);
    return [];
  }
}

async function write(id, fields, change) {
  try {
    const transaction = (await (opening ??= open())).transaction("chats", "readwrite");
    transaction.onabort = () => report(transaction.error);
    transaction.oncomplete = () => tabs.postMessage({ id, fields });
    change(transaction.objectStore("chats"));
  } catch (error) {
    report(error);
  }
}

export const loadChats = () => read();
export const saveChat = (chat) => write(chat.id, [], (chats) => (chats.put(chat), chats.transaction.commit()));
export const deleteChat = (id) => write(id, [], (chats) => (chats.delete(id), chats.transaction.commit()));

// Only those fields, and only of a chat that is still there, so that no tab undoes another's change.
export function saveFields(id, values) {
  return write(id, Object.keys(values), (chats) => {
    chats.get(id).onsuccess = ({ target: { result } }) => result && chats.put({ ...result, ...values });
  });
}

// `listener` gets no chat if the other tab has deleted it.
export function onOtherTabsChange(listener) {
  tabs.onmessage = async ({ data: { id, fields } }) => listener(id, (await read(id))[0], fields ?? []);
}

export function recall(key) {
  try {
    return localStorage.getItem(`corral.${key}`) ?? "";
  } catch {
    return "";
  }
}

export function remember(key, text) {
  try {
    if (text) localStorage.setItem(`corral.${key}`, text);
    else localStorage.removeItem(`corral.${key}`);
  } catch (error) {
    report(error);
  }
}
