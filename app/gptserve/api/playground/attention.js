// Fetches the attention map of the text that is showing.

import { call } from "./client.js";
import { $ } from "./dom.js";
import { messagesFor, tokensOf } from "./exchange.js";
import { clamp, counted } from "./format.js";
import { hideMap, showMap } from "./heatmap.js";
import { currentModel } from "./models.js";
import { chatting, thread } from "./session.js";

const MAX_TOKENS = 512; // This is the limit of /attention.
let fetching = null;

export async function refreshAttention() {
  const model = currentModel();
  $("attention").hidden = !model?.layers; // A model may have no attention, or none that its backend can show.
  fetching?.abort();
  hideMap();
  if (!model?.layers || !$("attention").open) return;
  const choice = { layers: [readIndex($("layer"), model.layers)], heads: [readIndex($("head"), model.heads)] };
  const last = thread().exchanges.at(-1);
  if (last && !last.ending) return say("The map is drawn when the answer ends.");
  const { signal } = (fetching = new AbortController());
  try {
    const ids = await shownIds(model, signal);
    if (!ids.length) return say("There is no text to map yet.");
    const prompt = ids.slice(-Math.min(MAX_TOKENS, model.context));
    say("Computing the map…");
    const map = await call("attention", { model: model.id, prompt, ...choice }, signal);
    showMap(map.tokens, map.attention[0][0]);
    say(coverage(prompt.length, ids.length));
  } catch (error) {
    if (!signal.aborted) say(`There is no map: ${error.message}`);
  }
}

function say(text) {
  $("coverage").textContent = text;
}

function coverage(mapped, all) {
  const tokens = counted(all, "token");
  const what = mapped < all ? `The last ${mapped} of ${tokens}, read without the earlier ones.` : `All ${tokens}.`;
  return `${what} Each row shows where one token looks. A long map scrolls.`;
}

// The field is set to the nearest value that the model has.
function readIndex(input, count) {
  const index = clamp(Math.round(Number(input.value)), 0, count - 1);
  Object.assign(input, { max: count - 1, value: index });
  return index;
}

// The tokens of the last exchange as the model read and wrote them, or else those of a prompt that is not yet sent.
async function shownIds(model, signal) {
  const tokenize = async (body) => (await call("tokenize", { model: model.id, ...body }, signal)).tokens;
  const { exchanges } = thread();
  const last = exchanges.at(-1);
  if (!last) return chatting() || !$("prompt").value ? [] : tokenize({ prompt: $("prompt").value });
  const given = chatting() ? { messages: messagesFor(last, exchanges.slice(0, -1)) } : { prompt: last.prompt };
  const hasOwnIds = last.model === model.id && last.pieces.length;
  const written = hasOwnIds
    ? tokensOf(last).map(({ id }) => id)
    : await tokenize({ prompt: last.text, add_special_tokens: false });
  return [...(await tokenize(given)), ...written];
}

$("attention").addEventListener("toggle", refreshAttention);
$("attention").addEventListener("change", refreshAttention);
$("prompt").addEventListener("change", () => thread().exchanges.length || refreshAttention());
