// Streams an answer into its exchange.

import { events } from "./client.js";
import { requestFor } from "./exchange.js";
import { PieceCutter } from "./pieces.js";

const ALTERNATIVES = 5;
const DETAILS = {
  text: { logprobs: ALTERNATIVES },
  chat: { logprobs: true, top_logprobs: ALTERNATIVES, stream_options: { include_usage: true } },
};

// Calls `onPieces` with each event's new pieces.
export async function generate(exchange, earlier, signal, onPieces) {
  // The server reports its own random seed only at the end, and a stopped answer should have one too.
  exchange.seed = exchange.options.seed || String(crypto.getRandomValues(new Uint32Array(1))[0]);
  const [path, body] = requestFor(exchange, earlier);
  const cutter = new PieceCutter();
  const start = performance.now();
  for await (const event of events(path, { ...body, ...DETAILS[exchange.mode] }, signal)) {
    const delta = exchange.mode === "chat" ? chatDelta(event) : textDelta(event);
    const pieces = cutter.cut(delta);
    exchange.reasoning += delta.reasoning;
    exchange.text += delta.text;
    exchange.pieces.push(...pieces);
    exchange.ending ??= delta.ending;
    exchange.usage ??= event.usage;
    if (pieces.length) {
      exchange.totalMs = performance.now() - start;
      exchange.firstTokenMs ??= exchange.totalMs;
    }
    onPieces(pieces);
  }
}

function textDelta({ text, logprobs, finish_reason }) {
  return { reasoning: "", text, tokens: logprobs ?? [], ending: finish_reason };
}

function chatDelta({ choices: [choice] }) {
  const entries = choice?.logprobs?.content ?? [];
  const brief = ({ token, logprob }) => ({ token, logprob });
  return {
    reasoning: choice?.delta.reasoning_content ?? "",
    text: choice?.delta.content ?? "",
    tokens: entries.map((entry) => ({ id: entry.id, ...brief(entry), top: entry.top_logprobs.map(brief) })),
    ending: choice?.finish_reason,
  };
}
