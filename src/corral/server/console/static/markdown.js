// Draws the trees that the server makes of a reply's Markdown. Only the elements and attributes
// that are named here can come of them.

import { call } from "./api.js";
import { h } from "./dom.js";
import { changed, state } from "./state.js";
import { copyButton } from "./widgets.js";

const words = (text) => new Set(text.split(" "));
const PLAIN = words("li hr em strong s code thead tbody tr");
const DIRECTED = words("p ul blockquote");
const MATH = words(
  "mi mn mo ms mtext mspace mrow mfrac msqrt mroot mstyle mpadded mphantom menclose msub msup msubsup " +
    "munder mover munderover mmultiscripts mprescripts mtable mtr mtd",
);
const MATH_ATTRIBUTES = words(
  "display displaystyle scriptlevel mathvariant form stretchy symmetric largeop movablelimits lspace rspace " +
    "minsize maxsize accent accentunder linethickness width height depth voffset notation columnspan rowspan style",
);

const blocksByText = new Map();
const blocksByReply = new WeakMap();
const viewsByBlock = new WeakMap();

export const noteBlocks = (reply, blocks) => blocksByReply.set(reply, blocks);

// Until the server has rendered a stored reply, it shows as plain text.
export function markdown(reply) {
  const blocks = blocksByReply.get(reply) ?? blocksByText.get(reply.content);
  return (blocks ?? [["p", {}, reply.content]]).map((block) => {
    if (!viewsByBlock.has(block)) viewsByBlock.set(block, h("div", { steady: true }, view(block)));
    return viewsByBlock.get(block);
  });
}

let isFetching = false;

export async function fetchMissing(messages) {
  const stored = messages.filter((each) => each.role === "assistant" && each.content && !blocksByReply.has(each));
  const texts = stored.map(({ content }) => content);
  const missing = texts.filter((text) => !blocksByText.has(text));
  if (!missing.length || isFetching || state.link !== "up") return;
  isFetching = true;
  const rendered = await call("_corral/markdown", { texts: missing }).catch(() => null);
  isFetching = false;
  if (!rendered) return;
  for (const text of blocksByText.keys()) if (!texts.includes(text)) blocksByText.delete(text);
  missing.forEach((text, at) => blocksByText.set(text, rendered[at]));
  changed();
}

function view(tree) {
  if (typeof tree === "string") return tree;
  const [tag, given, ...parts] = tree;
  if (tag === "math") return formula(tree);
  const children = parts.map(view);
  if (DIRECTED.has(tag)) return h(tag, { dir: directionOf(tree) }, children);
  if (PLAIN.has(tag)) return h(tag, null, children);
  // The page has its own first two levels.
  if (/^h[1-6]$/.test(tag)) return h(`h${Math.min(Number(tag[1]) + 2, 6)}`, { dir: "auto" }, children);
  switch (tag) {
    case "ol":
      return h(tag, { start: given.start, dir: directionOf(tree) }, children);
    case "th":
    case "td":
      return h(tag, { class: given.align, dir: "auto" }, children);
    case "span":
      return h(tag, { class: `code-${given.class}` }, children);
    case "table":
      return h("div", { class: "table", tabindex: 0 }, h(tag, null, children));
    case "a":
      return link(given.href, children);
    case "pre":
      return code(given.language, children);
    default:
      return children;
  }
}

// With "auto", a browser passes over the children that have a direction of their own.
function directionOf(tree) {
  const textOf = (part) => (typeof part === "string" ? part : part.slice(2).map(textOf).join(""));
  const first = textOf(tree).match(/\p{L}/u)?.[0] ?? "";
  return /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}]/u.test(first) ? "rtl" : "ltr";
}

function formula(tree) {
  const element = (part) => {
    if (typeof part === "string") return part;
    const [tag, given, ...parts] = part;
    const props = Object.fromEntries(Object.entries(given).filter(([name]) => MATH_ATTRIBUTES.has(name)));
    return h(part === tree || MATH.has(tag) ? tag : "mrow", { ...props, isMath: true }, parts.map(element));
  };
  const { display, source } = tree[1];
  return h("span", { class: `formula ${display ?? ""}`, title: source, dir: "ltr" }, element(tree));
}

function link(href, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return children;
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, children);
}

function code(language, children) {
  const text = () => children.map((run) => run.children?.[0] ?? run).join("");
  return h(
    "figure",
    { class: "code" },
    h("figcaption", null, h("span", null, language), copyButton("Copy code", text)),
    h("pre", { tabindex: 0 }, h("code", null, children)),
  );
}
