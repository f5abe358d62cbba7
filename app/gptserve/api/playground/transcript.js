// The output: tokens tinted by surprise, with their alternatives. Text is only ever set as text.

const output = document.getElementById("output");
const tip = document.getElementById("tip");
const entries = new WeakMap();
let chosen = null;
let decoder = null;
let scrollDue = false;

export const visible = (token) => token.replaceAll("\n", "↵").replaceAll(" ", "·");
export const percent = (share) => `${(100 * share).toFixed(1)}%`;

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

export function clear() {
  choose(null);
  output.replaceChildren();
}

export function addTurn(role, given = "") {
  decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  const turn = add(output, "div", `turn ${role}`);
  add(turn, "span", role === "user" ? "" : "given", given);
  return turn;
}

// The characters that a token completes. Its label writes the bytes of a split character as \xNN.
function completed(label) {
  const parts = label.split(/\\x([89a-f][0-9a-f])/);
  const bytes = parts.flatMap((part, n) => (n % 2 ? [parseInt(part, 16)] : [...new TextEncoder().encode(part)]));
  return decoder.decode(Uint8Array.from(bytes), { stream: true });
}

// `scored` is [{token, logprob, top}], and `text` is what these tokens add. A text's first token may
// lose a space, and a special token adds nothing.
export function addTokens(turn, text, scored) {
  keepUp();
  scored.forEach((entry, index) => {
    const whole = completed(entry.token);
    const own = [whole, whole.replace(/^ /, ""), ""].find((piece) => text.startsWith(piece));
    const span = add(turn, "span", "token", index === scored.length - 1 ? text : own);
    text = text.slice(own.length);
    span.style.setProperty("--surprise", Math.min(1, -entry.logprob / 5));
    entries.set(span, entry);
  });
}

// Scrolls with the text, unless the reader has scrolled away. Once a frame, since measuring lays out every token.
function keepUp() {
  if (scrollDue) return;
  const following = output.scrollHeight - output.scrollTop < output.clientHeight + 40;
  scrollDue = true;
  requestAnimationFrame(() => {
    scrollDue = false;
    if (following) output.scrollTop = output.scrollHeight;
  });
}

function choose(span) {
  chosen?.classList.remove("chosen");
  chosen = entries.has(span) ? span : null;
  tip.hidden = !chosen;
  if (!chosen) return;
  chosen.classList.add("chosen");
  const entry = entries.get(chosen);
  const isPicked = (one) => one.token === entry.token && one.logprob === entry.logprob;
  tip.replaceChildren();
  for (const one of entry.top.some(isPicked) ? entry.top : [...entry.top, entry]) {
    const row = add(tip, "div", isPicked(one) ? "picked" : "");
    row.style.setProperty("--share", percent(Math.exp(one.logprob)));
    add(row, "span", "", visible(one.token));
    add(row, "span", "", percent(Math.exp(one.logprob)));
  }
  const box = chosen.getBoundingClientRect();
  const fitsBelow = box.bottom + tip.offsetHeight + 12 < innerHeight;
  tip.style.left = `${Math.max(8, Math.min(box.left, innerWidth - tip.offsetWidth - 16))}px`;
  tip.style.top = `${fitsBelow ? box.bottom + 6 : box.top - tip.offsetHeight - 6}px`;
}

output.addEventListener("pointerover", (event) => choose(event.target));
output.addEventListener("mouseleave", () => choose(null));
output.addEventListener("blur", () => choose(null));
output.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step) return;
  event.preventDefault();
  const tokens = [...output.querySelectorAll(".token")];
  const next = tokens[Math.max(0, tokens.indexOf(chosen) + step)] ?? chosen;
  next?.scrollIntoView({ block: "nearest" });
  choose(next);
});
