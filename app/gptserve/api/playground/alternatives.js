// The tooltip with the likeliest tokens that could have stood in one token's place.

import { $, add, announce } from "./dom.js";
import { clamp, percent, visible } from "./format.js";

const GAP_PIXELS = 6;
const output = $("output");
const tip = $("tip");
const tokens = new WeakMap();
let chosen = null;
let chosenByKey = false;

export function offerAlternatives(span, token) {
  tokens.set(span, token);
}

export function hideAlternatives() {
  chosen?.classList.remove("chosen");
  chosen = null;
  tip.hidden = true;
}

function choose(span, byKey) {
  if (span === chosen) return;
  hideAlternatives();
  if (!tokens.has(span)) return;
  [chosen, chosenByKey] = [span, byKey];
  span.classList.add("chosen");
  const token = tokens.get(span);
  const isPicked = (one) => one.token === token.token && one.logprob === token.logprob;
  const share = (one) => percent(Math.exp(one.logprob));
  tip.replaceChildren();
  for (const one of token.top.some(isPicked) ? token.top : [...token.top, token]) {
    const row = add(tip, "div", isPicked(one) ? "picked" : "");
    row.style.setProperty("--share", share(one));
    add(row, "span", "", visible(one.token));
    add(row, "span", "", share(one));
  }
  tip.hidden = false;
  place();
  const spoken = (one) => `${visible(one.token)} ${share(one)}`;
  if (byKey) announce(`${spoken(token)}. Others: ${token.top.filter((one) => !isPicked(one)).map(spoken).join(", ")}`);
}

function isInView(span) {
  const [box, frame] = [span.getBoundingClientRect(), output.getBoundingClientRect()];
  return box.bottom > Math.max(frame.top, 0) && box.top < Math.min(frame.bottom, innerHeight);
}

function place() {
  const box = chosen.getBoundingClientRect();
  const fitsBelow = box.bottom + tip.offsetHeight + 2 * GAP_PIXELS < innerHeight;
  const rightmost = document.documentElement.clientWidth - tip.offsetWidth - GAP_PIXELS;
  tip.style.left = `${clamp(box.left, GAP_PIXELS, rightmost)}px`;
  tip.style.top = `${fitsBelow ? box.bottom + GAP_PIXELS : box.top - tip.offsetHeight - GAP_PIXELS}px`;
}

// An arrow key may itself scroll, so its choice stays with the token. A pointer's choice has moved from under it.
function afterMove() {
  if (chosen && chosenByKey && isInView(chosen)) place();
  else hideAlternatives();
}

function step(event) {
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!direction || event.altKey || event.metaKey) return;
  event.preventDefault();
  const spans = [...output.querySelectorAll(".answer .token, [open] .token")];
  const next = chosen ? spans[spans.indexOf(chosen) + direction] : spans.find(isInView);
  if (!next) return;
  next.scrollIntoView({ block: "nearest" });
  choose(next, true);
}

// It takes the key before the page does, so that closing the tooltip does not also stop the answer.
function closeOnEscape(event) {
  if (event.key !== "Escape" || !chosen) return;
  event.stopPropagation();
  hideAlternatives();
}

output.addEventListener("mousemove", (event) => choose(event.target, false)); // A tap sends this too.
output.addEventListener("mouseleave", hideAlternatives);
output.addEventListener("blur", hideAlternatives);
output.addEventListener("keydown", step);
window.addEventListener("keydown", closeOnEscape, { capture: true });
window.addEventListener("scroll", afterMove, { capture: true });
window.addEventListener("resize", afterMove);
