// Draws the view that the address names, whenever the state changes.

import * as chat from "./chat-view.js";
import { load } from "./chats.js";
import { keepingFocus } from "./controls.js";
import { byId, h, patch } from "./dom.js";
import * as live from "./live-view.js";
import * as models from "./models-view.js";
import { follow } from "./server.js";
import { changed, fault, onChange, state } from "./state.js";
import { problem } from "./widgets.js";

const views = new Map(Object.entries({ chat, models, live }));

function draw() {
  for (const name of views.keys()) {
    byId(`${name}-view`).hidden = name !== state.view;
    document.querySelector(`nav a[href="#${name}"]`).ariaCurrent = name === state.view ? "page" : null;
  }
  const { link, action, storage, newer } = state.faults;
  patch(byId("banner"), [link, action, storage, newer].map(problem), state.outcome && h("p", { role: "status" }, state.outcome));
  views.get(state.view).draw();
}

async function navigate() {
  const name = location.hash.slice(1);
  history.replaceState({ chat: state.chat.id }, "");
  fault("action", null);
  await changed({ outcome: null, view: views.has(name) ? name : "chat" });
  if (state.view === "chat") byId("message").focus();
}

await load();
onChange(() => keepingFocus(draw, () => [...(views.get(state.view).restingPlaces?.() ?? []), document.querySelector("nav [aria-current]")]));
addEventListener("hashchange", navigate);
// A block that held still for a selection catches up when that goes.
document.addEventListener("selectionchange", () => getSelection().isCollapsed && changed());
navigate();
follow();
