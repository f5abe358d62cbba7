// The sampling controls. Each shows the user's own value, or else the model's default.

import { $ } from "./dom.js";
import { chatting, session } from "./session.js";

const NEUTRAL = { temperature: 1, top_k: 0, top_p: 1, min_p: 0, repetition_penalty: 1 };
// A model with no defaults of its own gets these, with which small models stay coherent.
const CAUTIOUS = { temperature: 0.8, top_k: 40 };
const NEW_TOKENS = { text: 240, chat: 1024 }; // A chat's answer ends by itself, and may reason first.
const RANDOM_SEED = "-1"; // Chat takes it so, and both modes should agree.
const SLIDERS = Object.keys(NEUTRAL);
const FIELDS = ["max_tokens", "seed", "system"];
const RANGES = new Map(SLIDERS.map((name) => [name, { min: $(name).min, max: $(name).max, step: $(name).step }]));
let defaults = {};

const valueOf = (name) => session.settings[name] ?? defaults[name];

export function showSettings(model) {
  const own = Object.keys(model?.sampling ?? {}).length ? model.sampling : CAUTIOUS;
  defaults = { ...NEUTRAL, ...own, max_tokens: NEW_TOKENS[session.mode], seed: "", system: "" };
  showSliders();
  for (const name of FIELDS) $(name).value = valueOf(name);
  $("system").parentElement.hidden = !chatting();
}

// Whether the controls hold usable values. If not, the browser points to the one at fault.
export const checkSettings = () => FIELDS.every((name) => $(name).reportValidity());

// The seed stays text, since a number would round a large one.
export function readSettings() {
  const numbers = Object.fromEntries([...SLIDERS, "max_tokens"].map((name) => [name, Number(valueOf(name))]));
  const seed = valueOf("seed").trim();
  return { ...numbers, seed: seed === RANDOM_SEED ? "" : seed, system: valueOf("system").trim() };
}

function showSliders() {
  for (const [name, { min, max, step }] of RANGES) {
    // A model's default may lie outside the usual range, or between its steps.
    const slider = $(name);
    const value = valueOf(name);
    Object.assign(slider, { min: Math.min(min, value), max: Math.max(max, value), step, value });
    if (slider.valueAsNumber !== Number(value)) Object.assign(slider, { step: "any", value });
    showNumber(slider);
  }
}

function showNumber(slider) {
  slider.previousElementSibling.textContent = slider.value;
  $("defaults").hidden = !SLIDERS.some((name) => name in session.settings);
}

$("settings").addEventListener("input", ({ target }) => {
  const isSlider = RANGES.has(target.id);
  if (isSlider) target.step = RANGES.get(target.id).step;
  session.settings[target.id] = target.value;
  if (isSlider) showNumber(target);
});
$("defaults").addEventListener("click", () => {
  for (const name of SLIDERS) delete session.settings[name];
  showSliders();
  $(SLIDERS[0]).focus(); // The button has just been hidden.
});
