// Matches a stream's text to its tokens. A piece is {part, text, token}, where `part` is "reasoning" or "text",
// and `token` is {id, token, logprob, top}, or null for text that came without one.

export class PieceCutter {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #part = "text"; // A token whose text is held back stays with the token before it.

  // The pieces of one event. Their texts always add up to the event's own.
  cut({ reasoning, text, tokens }) {
    const rest = { reasoning, text };
    const pieces = tokens.map((token) => {
      if (rest.reasoning || rest.text) this.#part = rest.reasoning ? "reasoning" : "text";
      const part = this.#part;
      const own = ownText(this.#completedBy(token.token), rest[part]);
      rest[part] = rest[part].slice(own.length);
      return { part, text: own, token };
    });
    for (const [part, unclaimed] of Object.entries(rest)) {
      if (!unclaimed) continue;
      const last = pieces.findLast((piece) => piece.part === part);
      if (last) last.text += unclaimed;
      else pieces.push({ part, text: unclaimed, token: null });
    }
    return pieces;
  }

  // The characters that a token completes. Its label writes the bytes of a split character as \xNN.
  #completedBy(label) {
    const parts = label.split(/\\x([89a-f][0-9a-f])/);
    const bytes = parts.flatMap((part, n) => (n % 2 ? [parseInt(part, 16)] : [...new TextEncoder().encode(part)]));
    return this.#decoder.decode(Uint8Array.from(bytes), { stream: true });
  }
}

// The start of `text` that a token wrote. White space may be held back or trimmed, and a marker writes nothing.
function ownText(written, text) {
  if (text.startsWith(written)) return written;
  const word = written.trim();
  if (!word || !text.trimStart().startsWith(word)) return "";
  return text.slice(0, text.indexOf(word) + word.length);
}
