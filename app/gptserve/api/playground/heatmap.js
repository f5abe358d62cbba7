// One head's attention: a row for each token, shaded by how much it attends to each earlier one.

import { percent, visible } from "./transcript.js";

const canvas = document.getElementById("map");
const readout = document.getElementById("cell");
const SIZE = 1088;
const MARGIN = 112; // for the labels
let tokens = [];
let weights = [];
let cursor = [0, 0];

export function showMap(newTokens, newWeights) {
  [tokens, weights] = [newTokens.map(visible), newWeights];
  point(tokens.length - 1, tokens.length - 1);
}

function point(row, column) {
  if (!tokens.length) return;
  row = Math.max(0, Math.min(row, tokens.length - 1));
  column = Math.max(0, Math.min(column, row));
  cursor = [row, column];
  readout.textContent = `“${tokens[row]}” attends to “${tokens[column]}”: ${percent(weights[row][column])}`;
  draw();
}

function draw() {
  canvas.width = canvas.height = SIZE;
  const pen = canvas.getContext("2d");
  const cell = (SIZE - MARGIN) / tokens.length;
  const ink = getComputedStyle(document.body).color;
  pen.fillStyle = getComputedStyle(canvas).color;
  weights.forEach((row, y) => {
    row.slice(0, y + 1).forEach((weight, x) => {
      pen.globalAlpha = 0.05 + 0.95 * Math.sqrt(weight);
      pen.fillRect(MARGIN + x * cell, y * cell, cell - 1, cell - 1);
    });
  });
  Object.assign(pen, { globalAlpha: 1, fillStyle: ink, strokeStyle: ink, lineWidth: 3 });
  pen.strokeRect(MARGIN + cursor[1] * cell, cursor[0] * cell, cell - 1, cell - 1);
  Object.assign(pen, { font: `${Math.min(24, cell)}px monospace`, textAlign: "right", textBaseline: "middle" });
  tokens.forEach((token, index) => pen.fillText(token, MARGIN - 8, (index + 0.5) * cell, MARGIN - 12));
  pen.rotate(-Math.PI / 2);
  tokens.forEach((token, index) => pen.fillText(token, MARGIN - SIZE - 8, MARGIN + (index + 0.5) * cell, MARGIN - 12));
}

canvas.addEventListener("pointermove", ({ offsetX, offsetY }) => {
  const scale = SIZE / canvas.clientWidth;
  const cell = (SIZE - MARGIN) / tokens.length;
  point(Math.floor((offsetY * scale) / cell), Math.floor((offsetX * scale - MARGIN) / cell));
});
canvas.addEventListener("keydown", (event) => {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!step) return;
  event.preventDefault();
  point(cursor[0] + step[0], cursor[1] + step[1]);
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => point(...cursor));
