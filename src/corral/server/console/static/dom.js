// Views describe elements with `h`, and `patch` makes the page match with the fewest changes, so
// that focus, scrolling and selections stay. Text only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

// Besides attributes and handlers, `props` may have `key`, which tells an element from its
// siblings, `isMath`, and `steady`, with which it puts off any change that would spoil a selection.
export const h = (tag, props, ...children) => ({ tag, props: props ?? {}, children: shown(children) });

const shown = (children) => children.flat(Infinity).filter(Boolean);
const drawn = new WeakMap();
const kindOf = (view) => (view?.tag ? `${view.tag} ${view.props.key ?? view.props.class}` : "text");

export function patch(parent, ...views) {
  views = shown(views);
  const spare = new Map();
  for (const node of [...parent.childNodes].reverse()) {
    const kind = kindOf(drawn.get(node));
    if (!spare.has(kind)) spare.set(kind, []);
    spare.get(kind).push(node);
  }
  const nodes = views.map((view) => spare.get(kindOf(view))?.pop() ?? create(view));
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  nodes.forEach((node, at) => {
    if (views[at].tag) updateElement(node, views[at]);
    else updateText(node, views[at]);
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  });
}

function create(view) {
  if (view.props?.isMath) return document.createElementNS("http://www.w3.org/1998/Math/MathML", view.tag);
  return view.tag ? document.createElement(view.tag) : new Text();
}

function updateText(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = text.startsWith(old) ? old.length : 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

function updateElement(node, view) {
  const old = drawn.get(node);
  if (old === view || (old && view.props.steady && spoilsSelection(node, view))) return;
  drawn.set(node, view);
  for (const name of Object.keys({ ...old?.props, ...view.props })) {
    if (view.props[name] !== old?.props[name]) set(node, name, view.props[name]);
  }
  patch(node, view.children);
}

function set(node, name, value) {
  if (name === "key" || name === "steady" || name === "isMath") return;
  // The page's policy allows no style attribute, but does allow the property.
  if (name === "style") node.style.cssText = value ?? "";
  // A handler that returned false would cancel its event.
  else if (name.startsWith("on")) node[name] = value ? (event) => void value(event) : null;
  else if (name === "value" && node.tagName !== "PROGRESS") node.value = value;
  else if (value === undefined || value === null || value === false) node.removeAttribute(name);
  else node.setAttribute(name, value);
}

export function selectionIn(node) {
  const selection = getSelection();
  const range = selection.rangeCount && selection.getRangeAt(0);
  return range && !range.collapsed && range.intersectsNode(node) ? range : null;
}

function spoilsSelection(root, rootView) {
  const range = selectionIn(root);
  // Whether all of the node stays as it is, up to the selection's end.
  const stays = (node, view) => {
    if (range.comparePoint(node, 0) > 0) return true;
    if (!view || kindOf(drawn.get(node)) !== kindOf(view)) return false;
    if (view.tag) return [...node.childNodes].every((child, at) => stays(child, view.children[at]));
    return view.startsWith(node === range.endContainer ? node.data.slice(0, range.endOffset) : node.data);
  };
  return range && !stays(root, rootView);
}
