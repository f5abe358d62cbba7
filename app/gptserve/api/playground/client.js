// Talks to the server. Paths are relative, so the page also works behind a proxy's prefix.

import { storedKey } from "./key.js";

// The server answered with an error. `code` is the API's, such as "unauthorized".
export class Refusal extends Error {
  constructor({ message, code }) {
    super(message);
    this.code = code;
  }
}

export class Disconnection extends Error {
  constructor() {
    super("The server cannot be reached. This page will reconnect when it is back.");
  }
}

// Browsers report a network's failure as a TypeError, each in its own words.
async function overNetwork(promise) {
  try {
    return await promise;
  } catch (error) {
    throw error instanceof TypeError ? new Disconnection() : error;
  }
}

// JSON.stringify cannot write a BigInt, and a number would round a seed past 2^53.
function toJson(body) {
  const write = (value) => (typeof value === "bigint" ? value : JSON.stringify(value));
  return `{${Object.entries(body).map(([name, value]) => `"${name}":${write(value)}`)}}`;
}

async function send(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares the key's UTF-8.
  if (storedKey()) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(storedKey()))}`;
  const options = body ? { method: "POST", body: toJson(body) } : { cache: "no-store" };
  const response = await overNetwork(fetch(path, { ...options, headers, signal }));
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  if (problem?.error?.message) throw new Refusal(problem.error);
  if (response.status >= 502) throw new Disconnection(); // A proxy answers for a server that is gone.
  throw new Refusal({ message: `The server answered ${response.status}.` });
}

export async function call(path, body, signal) {
  return overNetwork((await send(path, body, signal)).json());
}

// Yields the events of a stream, and throws unless it ends as a whole one does.
export async function* events(path, body, signal) {
  const reader = (await send(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinishedLine = "";
  while (true) {
    const { value, done } = await overNetwork(reader.read());
    signal.throwIfAborted();
    if (done) throw new Disconnection();
    const lines = (unfinishedLine + value).split("\n");
    unfinishedLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error);
      yield event;
    }
  }
}

// The key itself stays out of the clipboard.
export function asCurl(path, body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const words = ["curl -N", quoted(new URL(path, location).href), "-H 'Content-Type: application/json'"];
  if (storedKey()) words.push('-H "Authorization: Bearer $GPTSERVE_API_KEY"');
  return [...words, "-d", quoted(toJson(body))].join(" ");
}
