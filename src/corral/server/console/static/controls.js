// What holds for every control, though a redraw may move or remove it.

const FOCUSABLE = "textarea, input, select, button, a[href], summary";
const isUsable = (node) => node.isConnected && node.checkVisibility() && !node.closest("[inert]");

// After the first click of two, another control may be under the pointer.
addEventListener(
  "click",
  (event) => {
    if (event.detail < 2 || !event.target.closest("button, a")) return;
    event.preventDefault();
    event.stopPropagation();
  },
  true,
);

// If `redraw` takes the focused control away, the focus goes to the nearest that is left in its
// row, list or section. `fallback` is for a part of the page that names no such place.
export function keepingFocus(redraw, fallback) {
  const [focused, near] = [document.activeElement, []];
  for (let place = focused; (place = place?.parentElement?.closest("li, ul, #adding")); ) {
    near.push(place, ...(place.matches("li") ? [place.nextElementSibling, place.previousElementSibling] : []));
  }
  redraw();
  if (focused === document.body || isUsable(focused)) return;
  const controls = near.flatMap((place) => [...(place?.querySelectorAll(FOCUSABLE) ?? [])]);
  [...controls, ...fallback()].find(isUsable)?.focus({ preventScroll: true });
}
