// The list of models, kept up to date, and the one that is chosen.

import { call } from "./client.js";
import { $ } from "./dom.js";
import { counted } from "./format.js";
import { storeKey } from "./key.js";
import { clearNotice, isServerAway, keyAccepted, showError, showNotice } from "./notices.js";
import { session } from "./session.js";

const RECONNECT_MS = 2000;
const select = $("model");
let models = [];
let listing = null;
let onChange = null;

export const currentModel = () => models.find(({ id }) => id === session.model);

// Calls `listener` when the chosen model changes or comes back, and tells it whether it is another model.
export function watchModels(listener) {
  onChange = listener;
  refreshModels();
}

export async function refreshModels() {
  listing?.abort(); // An older answer must not arrive after a newer one.
  const mine = (listing = new AbortController());
  try {
    const { data } = await call("v1/models", null, mine.signal);
    keyAccepted();
    const wasAway = isServerAway();
    if (!data.length) showNotice("The server has no model yet.", true);
    else if (wasAway) clearNotice();
    if (JSON.stringify(data) !== JSON.stringify(models)) showList(data);
    else if (wasAway && data.length) onChange(false);
  } catch (error) {
    showError(error);
  } finally {
    if (listing === mine) listing = null;
  }
}

function showList(newModels) {
  const before = JSON.stringify(currentModel());
  models = newModels;
  select.replaceChildren(...models.map(({ id }) => new Option(id, id)));
  if (models.length && !currentModel()) {
    if (session.model) showNotice(`${session.model} is no longer served, so ${models[0].id} is now chosen.`);
    choose(models[0].id);
  } else if (JSON.stringify(currentModel()) !== before) {
    choose(session.model);
  }
  select.value = session.model;
}

function choose(id) {
  const isAnother = id !== session.model;
  session.model = id;
  $("about").textContent = currentModel() ? describe(currentModel()) : "";
  onChange(isAnother);
}

function describe({ layers, heads, context }) {
  const sizes = layers ? [counted(layers, "layer"), counted(heads, "head")] : [];
  return [...sizes, `context ${context.toLocaleString("en")}`].join(" · ");
}

// Asking all the time would fill the server's log, so it asks when the user comes back or reaches for the list.
function refreshUnlessLocked() {
  if ($("unlock").hidden && !document.hidden && !listing) refreshModels();
}

select.addEventListener("change", () => choose(select.value));
select.addEventListener("pointerenter", refreshUnlessLocked);
select.addEventListener("focus", refreshUnlessLocked);
window.addEventListener("focus", refreshUnlessLocked);
document.addEventListener("visibilitychange", refreshUnlessLocked);
setInterval(() => isServerAway() && refreshUnlessLocked(), RECONNECT_MS);
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  storeKey($("key").value.trim());
  refreshModels();
});
