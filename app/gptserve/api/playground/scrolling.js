// Keeps the end of the output in view, unless the reader has scrolled up.

import { $ } from "./dom.js";

const NEAR_END_PIXELS = 8;
const output = $("output");
let following = true;
let lastTop = 0;
let due = false;

export function follow() {
  following = true;
  lastTop = output.scrollTop;
  keepUp();
}

// It scrolls once a frame at most, since measuring lays out every token.
export function keepUp() {
  if (due) return;
  due = true;
  requestAnimationFrame(() => {
    due = false;
    if (following) output.scrollTop = output.scrollHeight;
    lastTop = output.scrollTop;
  });
}

// New text also moves the end away, so only a move upward counts as the reader's.
output.addEventListener("scroll", () => {
  if (output.scrollHeight - output.scrollTop - output.clientHeight < NEAR_END_PIXELS) following = true;
  else if (output.scrollTop < lastTop) following = false;
  lastTop = output.scrollTop;
});
new ResizeObserver(keepUp).observe(output);
