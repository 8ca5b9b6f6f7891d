// All that the page shows. Code changes it and calls `changed`; only the views touch the page.

export const state = {
  view: "chat",
  // What the server last said. `server.js` alone writes these.
  link: "connecting", // or "up", or "down"
  models: [],
  status: null, // Null while the link is down, and in a cluster.
  isCluster: false,
  rates: Array(60).fill(0),
  suggestions: null,
  // The user's own.
  chats: new Map(),
  chat: null,
  // By a chat's id, so that none of these depends on which chat is open.
  drafts: new Map(),
  chatFaults: new Map(),
  attaching: new Map(), // Settles when the files that were chosen have been read.
  runs: new Map(), // The reply that is being written.
  renaming: null,
  wantsModel: false, // A message could not be sent, for lack of one.
  showsSettings: false,
  showsChats: false,
  isDragging: false,
  fit: null,
  pending: new Set(), // Actions that the server has not answered yet.
  outcome: null, // What the user should know of the last one.
  // What went wrong last, by the place that shows it.
  faults: {},
};

const listeners = [];
let drawing = null;

export const onChange = (listener) => listeners.push(listener);

// Resolves once the page shows the change.
export function changed(values = {}) {
  Object.assign(state, values);
  drawing ??= Promise.resolve().then(() => {
    drawing = null;
    for (const listener of listeners) listener();
  });
  return drawing;
}

export function fault(place, message) {
  state.faults[place] = message;
  changed();
}

export function chatFault(chat, message) {
  state.chatFaults.set(chat.id, message);
  changed();
}
