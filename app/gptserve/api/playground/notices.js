// Tells the user what has gone wrong: that a key is needed, that the server is away, or why a request failed.

import { Disconnection } from "./client.js";
import { $ } from "./dom.js";
import { storedKey } from "./key.js";

// The server's own advice for this names a field that the page does not have.
const TOO_LONG = "This no longer fits the model's context. Shorten the text, or clear the chat.";
let isAboutServer = false;

export function showError(error) {
  if (error.name === "AbortError") return;
  if (error.code === "unauthorized") askForKey();
  else if (error.code === "context_length_exceeded") showNotice(TOO_LONG);
  else showNotice(error.message, error instanceof Disconnection);
}

// A notice `aboutServer` lasts only until the server serves again.
export function showNotice(message, aboutServer = false) {
  isAboutServer = aboutServer;
  if ($("error").textContent !== message) $("error").textContent = message; // A screen reader reads each change.
  $("error").hidden = !message;
}

export const clearNotice = () => showNotice("");
export const isServerAway = () => isAboutServer;

export function keyAccepted() {
  if ($("unlock").contains(document.activeElement)) $("prompt").focus();
  $("unlock").hidden = true;
  $("key").value = "";
}

function askForKey() {
  clearNotice();
  $("key-problem").textContent = storedKey() ? "The server does not accept that key." : "This server needs an API key.";
  $("unlock").hidden = false;
  $("key").focus();
}
