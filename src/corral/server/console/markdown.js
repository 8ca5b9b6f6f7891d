// The part of Markdown that replies use most. Links and images stay text, so nothing is fetched.

import { element } from "./dom.js";

const INLINE = /(`[^`\n]+`|\*\*[^*\n]+\*\*)/;
const ITEM = /^\s*(?:[-*+]|(\d+)[.)])\s+(.*)/;

function inline(text) {
  return text.split(INLINE).map((part, at) => {
    if (at % 2 === 0) return part;
    return part[0] === "`"
      ? element("code", {}, part.slice(1, -1))
      : element("strong", {}, part.slice(2, -2));
  });
}

export function render(text) {
  const blocks = [];
  let open = null;
  const start = (node) => (blocks.push(node), node);

  for (const line of text.split("\n")) {
    const item = ITEM.exec(line);
    if (/^\s*```/.test(line)) {
      open = open?.tagName === "PRE" ? null : start(element("pre", { tabIndex: 0 }, element("code")));
    } else if (open?.tagName === "PRE") {
      open.firstChild.append(`${line}\n`);
    } else if (!line.trim()) {
      open = null;
    } else if (/^#{1,6} /.test(line)) {
      start(element("h3", {}, ...inline(line.replace(/^#+ /, ""))));
      open = null;
    } else if (item) {
      const tag = item[1] ? "OL" : "UL";
      if (open?.tagName !== tag) open = start(element(tag));
      open.append(element("li", item[1] ? { value: item[1] } : {}, ...inline(item[2])));
    } else if (open?.tagName === "P") {
      open.append("\n", ...inline(line));
    } else {
      open = start(element("p", {}, ...inline(line)));
    }
  }
  return blocks;
}
