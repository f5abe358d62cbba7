// Copy as curl: the request that the user is about to send, or else the one whose answer is showing.

import { asCurl } from "./client.js";
import { $, announce } from "./dom.js";
import { requestFor } from "./exchange.js";
import { showNotice } from "./notices.js";
import { thread } from "./session.js";

const CONFIRMATION_MS = 1500;

// `next` is the exchange that running would start, if any.
export async function copyCurl(next) {
  const { exchanges } = thread();
  const last = exchanges.at(-1);
  if (!next && !last) return showNotice("Type a message first.");
  const asked = ({ model, prompt, options }) => JSON.stringify([model, prompt, options]);
  const repeatsLast = !next || (last?.mode === "text" && asked(next) === asked(last));
  const command = asCurl(...(repeatsLast ? requestFor(last, exchanges.slice(0, -1)) : requestFor(next, exchanges)));
  try {
    await navigator.clipboard.writeText(command);
  } catch {
    // There is no clipboard over plain HTTP from another host, and a user may refuse it.
    return window.prompt("Copy this command:", command);
  }
  $("curl").textContent = "Copied";
  announce("Copied.");
  setTimeout(() => ($("curl").textContent = "Copy as curl"), CONFIRMATION_MS);
}
