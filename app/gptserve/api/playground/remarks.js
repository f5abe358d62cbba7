// What is said under an answer: its figures, and whatever its text alone would hide.

import { isInHistory, tokensOf } from "./exchange.js";
import { counted } from "./format.js";

export function figures(exchange) {
  const count = exchange.usage?.completion_tokens ?? tokensOf(exchange).length;
  const facts = [exchange.model];
  if (count) {
    const rate = Math.round((1000 * count) / exchange.totalMs).toLocaleString("en");
    facts.push(counted(count, "token"), `${rate} tokens/s`, `first token in ${exchange.firstTokenMs.toFixed(0)} ms`);
  }
  if (exchange.seed) facts.push(`seed ${exchange.seed}`);
  return facts.join(" · ");
}

export function caveats(exchange) {
  if (!exchange.ending) return "";
  const cropped = exchange.usage?.cropped_tokens;
  const context = counted(exchange.context, "token");
  const sentences = [
    cropped && `The prompt was cropped to the context of ${context}: the model did not see its first ${cropped}.`,
    whyItEnded(exchange),
    exchange.mode === "chat" && !isInHistory(exchange) && "This turn is left out of the chat.",
  ];
  return sentences.filter(Boolean).join(" ");
}

function whyItEnded({ ending, usage, options, context, text }) {
  if (ending === "stopped") return "Stopped.";
  if (ending === "failed") return "The answer broke off.";
  if (ending !== "length") return text.trim() ? "" : "The model ended without an answer.";
  if (usage?.completion_tokens < options.max_tokens) return `Cut off: the context of ${counted(context, "token")} is full.`;
  return `Cut off at the limit of ${counted(options.max_tokens, "new token")}.`;
}
