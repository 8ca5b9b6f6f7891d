// What was typed in a chat and not yet answered: its message box, and its open edits.

import { changed, state } from "./state.js";
import { recall, remember } from "./storage.js";

export const joined = (...texts) => texts.filter(Boolean).join("\n\n");

// `edits` has, by a message's place, its new `text` and which of its `attachments` stay.
function draftOf({ id }) {
  if (!state.drafts.has(id)) {
    state.drafts.set(id, { text: recall(`draft.${id}`), edits: JSON.parse(recall(`edits.${id}`) || "{}") });
  }
  return state.drafts.get(id);
}

export const textOf = (chat) => draftOf(chat).text;
export const editsOf = (chat) => draftOf(chat).edits;

// Until a message is answered it stays in the stored draft, so that a reload gives it back.
export function setText(chat, text) {
  draftOf(chat).text = text;
  const unanswered = state.runs.get(chat.id)?.unanswered;
  if (state.chats.has(chat.id)) remember(`draft.${chat.id}`, joined(unanswered?.content, text));
  return changed();
}

// With no `edit`, that message's is closed.
export const setEdit = (chat, at, edit) => setEdits(chat, { ...editsOf(chat), [at]: edit });

export function setEdits(chat, edits) {
  const open = Object.entries(edits).filter(([, edit]) => edit);
  draftOf(chat).edits = Object.fromEntries(open);
  remember(`edits.${chat.id}`, open.length ? JSON.stringify(edits) : "");
  return changed();
}

export function discardDraft({ id }) {
  state.drafts.delete(id);
  for (const kind of ["draft", "edits"]) remember(`${kind}.${id}`, "");
}

// Another tab's typing shows here too, unless this one has that chat open.
addEventListener("storage", ({ key }) => {
  const id = key?.match(/^corral\.(?:draft|edits)\.(.*)/)?.[1];
  if (id && id !== state.chat?.id && !state.runs.has(id) && state.drafts.delete(id)) changed();
});
