// Shows the view that the address names, and keeps it fresh.

import * as chat from "./chat.js";
import { byId, notify } from "./dom.js";
import * as live from "./live.js";
import * as models from "./models.js";

const views = new Map(Object.entries({ chat, models, live }));
let visit = 0;

async function show() {
  const own = ++visit;
  const current = views.has(location.hash.slice(1)) ? location.hash.slice(1) : "chat";
  for (const name of views.keys()) {
    byId(`${name}-view`).hidden = name !== current;
    document.querySelector(`nav a[href="#${name}"]`).ariaCurrent = name === current ? "page" : null;
  }
  if (current === "chat") byId("message").focus();
  const { refresh, refreshSeconds } = views.get(current);
  while (own === visit) {
    await refresh().then(() => notify(null), notify);
    if (!refreshSeconds) return;
    await new Promise((resolve) => setTimeout(resolve, refreshSeconds * 1000));
  }
}

addEventListener("hashchange", show);
show();
