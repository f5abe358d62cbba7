// The API key, which the playground and /docs share until their tab is closed.

import { load, save } from "./storage.js";

let key = load("key") ?? "";

export const storedKey = () => key;

export function storeKey(newKey) {
  key = newKey;
  save("key", key);
}
