// Keeps a scrolling element at its end, until the reader scrolls up or selects something in it.

import { selectionIn } from "./dom.js";

const NEAR_PIXELS = 8;

export function follower(scroller, content, isWanted) {
  let [follows, top] = [true, 0];

  // Only a move upwards ends it. Being short of the end may just mean that the sizes changed.
  function look() {
    const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_PIXELS;
    if (scroller.clientHeight) follows = isAtEnd || (follows && scroller.scrollTop >= top - 1);
    top = scroller.scrollTop;
  }

  function catchUp() {
    if (follows && isWanted() && !selectionIn(scroller)) scroller.scrollTop = scroller.scrollHeight;
    top = scroller.scrollTop;
  }

  scroller.addEventListener("scroll", look);
  const sizes = new ResizeObserver(catchUp);
  sizes.observe(scroller);
  sizes.observe(content);

  // `jump` is "start" or "end", for content that is new.
  return (change, jump) => {
    look();
    change();
    if (jump) follows = jump === "end";
    if (jump === "start") scroller.scrollTop = 0;
    catchUp();
  };
}
