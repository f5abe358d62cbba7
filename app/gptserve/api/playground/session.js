// All that the user has typed, chosen and been answered. It outlasts a reload, and a visit to another page.

import { load, save } from "./storage.js";

export const session = {
  model: null,
  mode: "text",
  settings: {}, // It holds only the controls that the user has changed.
  text: { draft: null, exchanges: [] },
  chat: { draft: null, exchanges: [] },
  ...load("session"),
};

export const chatting = () => session.mode === "chat";

// The draft and the exchanges of the mode that is showing.
export const thread = () => session[session.mode];

export function saveSession() {
  // The tokens of a long answer can exceed the quota. Its text is then kept without them.
  if (!save("session", session)) save("session", session, (name, value) => (name === "pieces" ? [] : value));
}
