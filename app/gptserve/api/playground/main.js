// The page's controls, and one run from request to statistics.

import { asCurl, call, events } from "./client.js";
import { showMap } from "./heatmap.js";
import { addTokens, addTurn, clear } from "./transcript.js";

const ALTERNATIVES = 5;
const MAPPED_TOKENS = 48;
const $ = (id) => document.getElementById(id);
const form = $("form");
let models = [];
let messages = [];
let lastText = "";
let running = null;

const model = () => models.find(({ id }) => id === $("model").value);
const chatting = () => form.elements.mode.value === "chat";

// Shows what goes wrong in `action`, except being stopped.
const reported = (action) => async (event) => {
  try {
    await action(event);
  } catch (error) {
    if (error.name !== "AbortError") Object.assign($("error"), { hidden: false, textContent: error.message });
  }
};

function request() {
  const given = [...form.querySelectorAll("aside input[name]")].filter((input) => input.value !== "");
  const options = Object.fromEntries(given.map((input) => [input.name, Number(input.value)]));
  const body = { model: $("model").value, ...options, stream: true };
  if (!chatting()) return ["generate", { prompt: $("prompt").value, ...body }];
  return ["v1/chat/completions", { messages: [...messages, { role: "user", content: $("prompt").value }], ...body }];
}

// An event of either route, in the form of /generate's.
function native(event) {
  if (!event.choices) return event;
  const [{ delta, logprobs }] = event.choices;
  const scored = logprobs.content.map((entry) => ({ ...entry, top: entry.top_logprobs }));
  return { text: delta.content, logprobs: scored, seed: event.seed };
}

async function run(event) {
  event.preventDefault();
  if (running) return;
  const [path, body] = request();
  const [chat, prompt, sent] = [chatting(), $("prompt").value, performance.now()];
  const scoring = chat ? { logprobs: true, top_logprobs: ALTERNATIVES } : { logprobs: ALTERNATIVES };
  let [turn, answer, count, first] = [null, "", 0, 0];
  setRunning(new AbortController());
  $("error").hidden = true;
  try {
    for await (const part of events(path, { ...body, ...scoring }, running.signal)) {
      const { text, logprobs, seed } = native(part);
      if (!turn) [turn, first] = [beginAnswer(chat, prompt), performance.now() - sent];
      addTokens(turn, text, logprobs);
      [answer, count] = [answer + text, count + logprobs.length];
      const rate = Math.round((1000 * count) / (performance.now() - sent)).toLocaleString();
      const facts = [`${count} tokens`, `${rate} tokens/s`, `first token in ${first.toFixed(0)} ms`];
      $("stats").textContent = [...facts, ...(seed === undefined ? [] : [`seed ${seed}`])].join(" · ");
    }
  } finally {
    setRunning(null);
    if (turn && chat) messages = [...body.messages, { role: "assistant", content: answer }];
    if (turn) lastText = chat ? answer : prompt + answer;
  }
  await drawAttention();
}

function beginAnswer(chat, prompt) {
  if (!chat) {
    clear();
    return addTurn("text", prompt);
  }
  addTurn("user", prompt);
  $("prompt").value = "";
  return addTurn("assistant");
}

function setRunning(controller) {
  running = controller;
  $("run").disabled = Boolean(running);
  $("stop").disabled = !running;
  $("output").setAttribute("aria-busy", Boolean(running));
}

function reset() {
  running?.abort();
  clear();
  [messages, lastText, $("stats").textContent] = [[], "", ""];
}

async function drawAttention() {
  if (!$("attention").open || !model().layers || !$("layer").checkValidity() || !$("head").checkValidity()) return;
  const { id, context } = model();
  const { tokens } = await (await call("tokenize", { model: id, prompt: lastText || $("prompt").value })).json();
  const prompt = tokens.length ? tokens.slice(0, Math.min(MAPPED_TOKENS, context)) : "";
  const choice = { layers: [Number($("layer").value)], heads: [Number($("head").value)] };
  const map = await (await call("attention", { model: id, prompt, ...choice })).json();
  showMap(map.tokens, map.attention[0][0]);
}

async function listModels() {
  const chosen = $("model").value;
  models = (await (await call("v1/models")).json()).data;
  const ids = models.map(({ id }) => id);
  if (ids.join("\n") === [...$("model").options].map(({ value }) => value).join("\n")) return;
  $("model").replaceChildren(...ids.map((id) => new Option(id, id, false, id === chosen)));
  describeModel();
}

function describeModel() {
  if (!model()) return;
  const { layers, heads, context, chat } = model();
  const sizes = layers ? `${layers} layers · ${heads} heads · ` : "";
  $("about").textContent = `${sizes}context ${context.toLocaleString()}`;
  $("attention").hidden = !layers; // A model may have no attention, or none that its backend can show.
  for (const [input, count] of [[$("layer"), layers], [$("head"), heads]]) {
    Object.assign(input, { max: count - 1, value: Math.max(0, Math.min(input.value, count - 1)) });
  }
  $("chat-mode").disabled = !chat;
  $("chat-mode").parentElement.title = chat ? "" : "This model has no chat template.";
  if (!chat) form.elements.mode.value = "text";
}

async function copyCurl() {
  const command = asCurl(...request());
  if (!navigator.clipboard) return window.prompt("Copy this command:", command); // plain HTTP from another host
  await navigator.clipboard.writeText(command);
  $("curl").textContent = "Copied";
  setTimeout(() => ($("curl").textContent = "Copy as curl"), 1500);
}

function showValues() {
  for (const label of form.querySelectorAll("label:has(output)")) {
    label.querySelector("output").value = label.querySelector("input").value;
  }
}

form.addEventListener("submit", reported(run));
form.addEventListener("input", showValues);
form.querySelector(".tabs").addEventListener("change", reset);
$("stop").addEventListener("click", () => running?.abort());
$("clear").addEventListener("click", reset);
$("curl").addEventListener("click", reported(copyCurl));
$("model").addEventListener("change", describeModel);
$("model").addEventListener("change", reset);
$("attention").addEventListener("toggle", reported(drawAttention));
$("attention").addEventListener("change", reported(drawAttention));
$("key").addEventListener("change", reported(() => {
  $("error").hidden = true;
  return listModels();
}));
window.addEventListener("focus", reported(listModels)); // a checkpoint may have appeared meanwhile
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
});
showValues();
reported(listModels)();
