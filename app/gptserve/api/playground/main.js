// The page's actions: running, stopping, clearing, and changing the mode or the model.

import { refreshAttention } from "./attention.js";
import { copyCurl } from "./curl.js";
import { $, announce, setAvailable } from "./dom.js";
import { isInHistory, newExchange } from "./exchange.js";
import { generate } from "./generation.js";
import { currentModel, refreshModels, watchModels } from "./models.js";
import { clearNotice, keyAccepted, showError } from "./notices.js";
import { caveats } from "./remarks.js";
import { chatting, saveSession, session, thread } from "./session.js";
import { checkSettings, readSettings, showSettings } from "./settings.js";
import { showExchanges, update } from "./transcript.js";

const EXAMPLE_PROMPT = "ROMEO:";
const WORDING = {
  text: { run: "Generate", key: "Ctrl+Enter", placeholder: "Text for the model to continue" },
  chat: { run: "Send", key: "Enter", placeholder: "Message" },
};
const prompt = $("prompt");
let running = null; // It is {exchange, controller} while an answer streams.

const hasPrompt = () => !chatting() || prompt.value.trim() !== ""; // A text may start from nothing.
const exchangeFor = (text) => newExchange(session.mode, currentModel(), text, readSettings());

// Whether a request can be made. If not, the user is shown why.
function isReady() {
  if (!currentModel()) refreshModels();
  return Boolean(currentModel()) && checkSettings();
}

function submit() {
  if (running || !isReady() || !hasPrompt()) return;
  const text = prompt.value;
  if (!chatting()) return run(text, []);
  setDraft("");
  const { exchanges } = thread();
  const last = exchanges.at(-1);
  const asksAgain = last?.prompt === text && !isInHistory(last);
  run(text, asksAgain ? exchanges.slice(0, -1) : exchanges);
}

function retry() {
  const { exchanges } = thread();
  if (running || !exchanges.length || !isReady()) return;
  const last = exchanges.at(-1);
  if (last.ending === "failed" && prompt.value === last.prompt) setDraft("");
  run(last.prompt, exchanges.slice(0, -1));
}

async function run(text, earlier) {
  const before = thread().exchanges;
  const exchange = exchangeFor(text);
  const controller = new AbortController();
  running = { exchange, controller };
  thread().exchanges = [...earlier, exchange];
  clearNotice();
  showThread();
  $("workspace").scrollIntoView({ block: "nearest" });
  announce("Generating.");
  try {
    await generate(exchange, earlier, controller.signal, (pieces) => update(exchange, pieces));
    finish();
    keyAccepted();
    announce(`${exchange.text} ${caveats(exchange)}`);
  } catch (error) {
    if (!controller.signal.aborted) fail(error, before);
  }
}

// The question goes back into its box. A request that got no answer at all leaves the output as it was `before`.
function fail(error, before) {
  const { exchange } = running;
  exchange.ending = "failed";
  if (chatting() && !prompt.value) setDraft(exchange.prompt);
  const isQuestionKept = !chatting() || prompt.value === exchange.prompt;
  if (!exchange.pieces.length && isQuestionKept) {
    thread().exchanges = before;
    showExchanges(before);
  }
  finish();
  showError(error);
  // The model may have been removed, or the server may be stopping.
  if (["model_not_found", "unavailable"].includes(error.code)) refreshModels();
}

function finish() {
  update(running.exchange);
  running = null;
  showButtons();
  refreshAttention();
  saveSession();
}

function stop() {
  if (!running) return;
  running.controller.abort();
  running.exchange.ending ??= "stopped";
  finish();
  announce("Stopped.");
}

function clear() {
  stop();
  thread().exchanges = [];
  clearNotice();
  showThread();
  saveSession();
  announce("Cleared.");
}

function setDraft(text) {
  prompt.value = thread().draft = text;
  showButtons();
}

function setMode(mode) {
  if (mode !== session.mode) stop();
  session.mode = mode;
  const model = currentModel();
  const wording = WORDING[mode];
  $(`${mode}-mode`).checked = true;
  $("workspace").dataset.mode = mode;
  $("run").textContent = wording.run;
  $("run-key").textContent = wording.key;
  prompt.placeholder = wording.placeholder;
  prompt.value = thread().draft ?? (model && !model.chat ? EXAMPLE_PROMPT : "");
  showSettings(model);
  showThread();
}

function showThread() {
  showExchanges(thread().exchanges);
  showButtons();
  refreshAttention();
}

function showButtons() {
  setAvailable($("run"), !running && hasPrompt());
  setAvailable($("stop"), Boolean(running));
  setAvailable($("retry"), !running && thread().exchanges.length > 0);
  $("retry").hidden = !chatting();
  $("output").setAttribute("aria-busy", Boolean(running));
}

function modelChanged(isAnother) {
  const model = currentModel();
  if (!model) return refreshAttention();
  if (isAnother) stop();
  $("chat-mode").disabled = !model.chat;
  $("chat-mode").parentElement.title = model.chat ? "" : "This model has no chat template.";
  if (!model.chat) setMode("text");
  else setMode(isAnother ? "chat" : session.mode);
}

function handleKey(event) {
  if (event.isComposing) return; // The key belongs to an input method.
  if (event.key === "Escape") stop();
  if (event.key !== "Enter" || event.target === $("key")) return;
  // A touch keyboard has no Shift+Enter, so there Enter stays a line break.
  const sendsMessage = chatting() && event.target === prompt && !event.shiftKey && matchMedia("(hover: hover)").matches;
  if (!(event.ctrlKey || event.metaKey || sendsMessage)) return;
  event.preventDefault();
  submit();
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  submit();
});
prompt.addEventListener("input", () => {
  thread().draft = prompt.value;
  showButtons();
});
$("modes").addEventListener("change", ({ target }) => setMode(target.value));
$("stop").addEventListener("click", stop);
$("retry").addEventListener("click", retry);
$("clear").addEventListener("click", clear);
$("curl").addEventListener("click", () => isReady() && copyCurl(hasPrompt() ? exchangeFor(prompt.value) : null));
document.addEventListener("keydown", handleKey);
window.addEventListener("pagehide", () => {
  stop();
  saveSession();
});
setMode(session.mode);
watchModels(modelChanged);
