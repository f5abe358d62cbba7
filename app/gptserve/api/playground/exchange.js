// An exchange is one prompt with its answer, as plain data. This makes one, and the request that it stands for.

export function newExchange(mode, model, prompt, { system, ...options }) {
  return {
    mode,
    model: model.id,
    context: model.context,
    prompt,
    system,
    options,
    reasoning: "",
    text: "",
    pieces: [], // See pieces.js.
    ending: null, // It becomes "stop" or "length" by the server's word, or else "stopped" or "failed".
    seed: null,
    usage: null,
    firstTokenMs: null,
    totalMs: null,
  };
}

export const tokensOf = (exchange) => exchange.pieces.map((piece) => piece.token).filter(Boolean);

// Whether later turns of a chat build on it.
export const isInHistory = (exchange) => exchange.ending !== "failed" && exchange.text.trim() !== "";

// The chat that leads to an exchange's answer. `earlier` are the exchanges before it.
export function messagesFor(exchange, earlier) {
  const messages = exchange.system ? [{ role: "system", content: exchange.system }] : [];
  for (const { prompt, text, reasoning } of earlier.filter(isInHistory)) {
    messages.push({ role: "user", content: prompt });
    messages.push({ role: "assistant", content: text, reasoning_content: reasoning || undefined });
  }
  return [...messages, { role: "user", content: exchange.prompt }];
}

// The path and the body that ask for an exchange's answer. Once it has one, they ask for the same again.
export function requestFor(exchange, earlier) {
  const { seed: chosenSeed, ...options } = exchange.options;
  const seed = exchange.seed ?? chosenSeed;
  const body = { model: exchange.model, ...options, ...(seed && { seed: BigInt(seed) }), stream: true };
  if (exchange.mode === "text") return ["generate", { prompt: exchange.prompt, ...body }];
  return ["v1/chat/completions", { messages: messagesFor(exchange, earlier), ...body }];
}
