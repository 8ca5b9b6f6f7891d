// The list of chats.

import { download, isBlank, messagesOf, newestFirst, open, remove, runOf, startNew, titleOf, update } from "./chats.js";
import { byId, h, patch } from "./dom.js";
import { changed, state } from "./state.js";
import { button, quiet } from "./widgets.js";

export function draw() {
  const chats = newestFirst().filter((chat) => !isBlank(chat) && (messagesOf(chat).length || chat !== state.chat));
  patch(byId("chats"), chats.length ? chats.map(row) : h("li", null, quiet("Your chats will be listed here.")));
  byId("sidebar").classList.toggle("open", state.showsChats);
  byId("show-chats").ariaExpanded = String(state.showsChats);
  byId("conversation").inert = state.showsChats;
}

export async function showDrawer(showsChats) {
  await changed({ showsChats });
  byId(showsChats ? "new-chat" : "show-chats").focus();
}

function row(chat) {
  const [title, isOpen] = [titleOf(chat), chat === state.chat];
  const props = { key: chat.id, "aria-current": isOpen && "true", "aria-busy": runOf(chat) && "true" };
  if (state.renaming === chat) return h("li", props, nameField(chat));
  const rename = async () => {
    await changed({ renaming: chat });
    byId("chat-name").select();
  };
  const small = { class: "small" };
  return h(
    "li",
    props,
    button(title, () => open(chat), { class: "title", title, dir: "auto" }),
    !isOpen && (state.chatFaults.get(chat.id) ? h("p", { class: "fault" }, "Not sent") : !messagesOf(chat).length && quiet("Draft")),
    isOpen &&
      h(
        "div",
        { class: "tools" },
        button("Rename", rename, small),
        button("Export", () => download(chat), small),
        button("Delete", () => confirm(`Delete “${title}”?`) && remove(chat), small),
      ),
  );
}

function nameField(chat) {
  const save = ({ target }) => {
    if (state.renaming !== chat) return;
    changed({ renaming: null });
    update(chat, { title: target.value.trim() });
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    // The key would go on to press the button that gets the focus.
    event.preventDefault();
    save(event);
  };
  return h("input", { id: "chat-name", "aria-label": "Chat name", value: titleOf(chat), maxlength: 200, onblur: save, onkeydown });
}

byId("show-chats").onclick = () => showDrawer(true);
byId("shade").onclick = () => showDrawer(false);
// The list is a drawer only on a narrow screen.
addEventListener("resize", () => state.showsChats && !byId("shade").checkVisibility() && changed({ showsChats: false }));
byId("new-chat").onclick = async () => {
  await startNew();
  byId("message").focus();
};
