// Small parts that several views use.

import { isImage } from "./chats.js";
import { h } from "./dom.js";
import { act } from "./server.js";
import { chatFault, state } from "./state.js";

export const quiet = (...parts) => h("p", { class: "quiet" }, parts.filter(Boolean).join("\u00a0· "));
export const problem = (message) => message && h("p", { class: "fault", role: "alert" }, message);
export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
export const button = (label, onclick, props) => h("button", { type: "button", onclick, ...props }, label);

export const card = (key, about, ...actions) =>
  h("li", { key, class: "card row" }, h("div", { class: "wide" }, about), h("div", { class: "row" }, actions));

export function bytes(amount) {
  const mebibytes = amount / 2 ** 20;
  return mebibytes < 1024 ? `${Math.ceil(mebibytes)}\u00a0MiB` : `${(mebibytes / 1024).toFixed(1)}\u00a0GiB`;
}

export function bar(parts, whole) {
  return h("div", { class: "bar" }, parts.map((part) => h("span", { style: `width: ${(100 * part) / whole}%` })));
}

// A button that asks something of the server. One that is really disabled would lose the focus.
export function action(label, subject, work, props) {
  const name = `${label} ${subject}`;
  const marks = { "aria-label": name, "aria-disabled": state.pending.has(name) && "true" };
  return button(label, () => act(name, work), { ...marks, ...props });
}

export function copyButton(label, text) {
  const onclick = async ({ currentTarget }) => {
    try {
      await copy(text());
      currentTarget.toggleAttribute("data-copied", true);
      setTimeout(() => currentTarget.removeAttribute("data-copied"), 1500);
    } catch {
      chatFault(state.chat, "The browser did not allow copying. Select the text instead.");
    }
  };
  return button("Copy", onclick, { class: "small", "aria-label": label });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that is served without TLS to another machine has only the old way.
  document.oncopy = (event) => {
    event.preventDefault();
    event.clipboardData.setData("text/plain", text);
  };
  const isDone = document.execCommand("copy");
  document.oncopy = null;
  if (!isDone) throw new Error();
}

export const attached = (attachment) =>
  isImage(attachment) ? h("img", { src: attachment, alt: "Attached image" }) : h("span", { class: "file" }, attachment.name);

export function removable(attachments, remove) {
  const label = (attachment) => `Remove ${isImage(attachment) ? "image" : attachment.name}`;
  const item = (each, at) => h("li", null, attached(each), button("×", () => remove(at), { "aria-label": label(each) }));
  return attachments.length > 0 && h("ul", { class: "attachments" }, attachments.map(item));
}
