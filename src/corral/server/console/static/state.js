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
  lostPulls: [],
  // The user's own.
  chats: new Map(),
  chat: null,
  draft: "",
  runs: new Map(), // The reply that is being written, by its chat's id.
  editing: null,
  renaming: null,
  wantsModel: false, // A message could not be sent, for lack of one.
  showsSettings: false,
  showsChats: false,
  isDragging: false,
  fit: null,
  pending: new Set(), // Actions that the server has not answered yet.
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
