// Everything reaches the page as a node or as text. Nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export const quiet = (text) => element("p", { className: "quiet" }, text);
export const fault = (error) => element("p", { className: "fault", role: "alert" }, error.message);

export function notify(error) {
  Object.assign(byId("notice"), { textContent: error?.message ?? "", hidden: !error });
}

export function bar(parts, whole) {
  const pieces = parts.map((part) => {
    const piece = element("span");
    piece.style.width = `${(100 * part) / whole}%`;
    return piece;
  });
  return element("div", { className: "bar" }, ...pieces);
}

export function bytes(count) {
  const mebibytes = count / 2 ** 20;
  return mebibytes < 1024 ? `${Math.ceil(mebibytes)} MiB` : `${(mebibytes / 1024).toFixed(1)} GiB`;
}
