// Shows exchanges: the prompt, the reasoning apart from the answer, and each token tinted by its surprise.

import { hideAlternatives, offerAlternatives } from "./alternatives.js";
import { $, add } from "./dom.js";
import { caveats, figures } from "./remarks.js";
import { follow, keepUp } from "./scrolling.js";

const FULL_TINT_NATS = 5; // A token of under 0.7% gets the strongest tint.
const output = $("output");
const views = new WeakMap();

export function showExchanges(exchanges) {
  hideAlternatives();
  output.replaceChildren(...exchanges.map((exchange) => viewOf(exchange).root));
  follow();
}

// Shows an exchange's new pieces, and whatever else has changed in it.
export function update(exchange, pieces = []) {
  const view = viewOf(exchange);
  for (const { part, text, token } of pieces) {
    const span = add(view[part], "span", token ? "token" : "", text);
    if (!token) continue;
    span.style.setProperty("--surprise", Math.min(1, -token.logprob / FULL_TINT_NATS));
    offerAlternatives(span, token);
  }
  view.root.dataset.ending = exchange.ending ?? "none";
  view.thoughts.hidden = !exchange.reasoning.trim();
  view.caveats.textContent = caveats(exchange);
  view.figures.textContent = figures(exchange);
  keepUp();
}

function viewOf(exchange) {
  if (!views.has(exchange)) {
    views.set(exchange, emptyView(exchange));
    const plain = ["reasoning", "text"].map((part) => ({ part, text: exchange[part] })).filter(({ text }) => text);
    update(exchange, exchange.pieces.length ? exchange.pieces : plain);
  }
  return views.get(exchange);
}

function emptyView({ mode, prompt }) {
  const root = Object.assign(document.createElement("div"), { className: "exchange" });
  if (mode === "chat") {
    add(root, "h3", "unseen", "You");
    add(root, "div", "user", prompt);
    add(root, "h3", "unseen", "Answer");
  }
  const thoughts = Object.assign(add(root, "details", "thoughts"), { open: true });
  add(thoughts, "summary", "", "Reasoning");
  const reasoning = add(thoughts, "div", "reasoning");
  const text = add(root, "div", mode === "chat" ? "answer assistant" : "answer");
  if (mode === "text") add(text, "span", "given", prompt);
  return { root, thoughts, reasoning, text, caveats: add(root, "p", "caveats"), figures: add(root, "p", "figures") };
}
