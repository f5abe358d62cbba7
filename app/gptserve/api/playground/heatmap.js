// Draws one head's attention: a row for each token, shaded by how much it attends to each earlier one.
// Cells keep a readable size, so a long map scrolls. The canvas holds only the part in view, with its labels.

import { $ } from "./dom.js";
import { clamp, percent, visible } from "./format.js";

// These are in CSS pixels.
const SMALLEST_CELL = 15;
const LARGEST_CELL = 32;
const LABEL_SIZE = 12;
const LABEL_GAP = 6;
const LONGEST_LABEL = 10; // It counts characters.

const frame = $("map");
const sheet = frame.firstElementChild;
const canvas = sheet.firstElementChild;
const pen = canvas.getContext("2d");
const font = `${LABEL_SIZE}px ${getComputedStyle(frame).fontFamily}`;
let tokens = [];
let weights = [];
const cursor = { row: 0, column: 0 };
let scrolled = { left: 0, top: 0 }; // The frame itself forgets this while it is hidden.
let cell = SMALLEST_CELL;
let margin = 0; // The labels take this much, at the left and at the bottom.

export function showMap(newTokens, newWeights) {
  // Another head of the same text keeps the reader's place.
  const isNewText = String(newTokens.map(visible)) !== String(tokens);
  const { left, top } = isNewText ? { left: 0, top: 0 } : scrolled;
  [tokens, weights] = [newTokens.map(visible), newWeights];
  frame.hidden = false;
  layOut();
  frame.scrollTo(left, top);
  const lastInView = Math.floor((Math.min(frame.clientWidth, frame.clientHeight) - margin) / cell) - 1;
  if (isNewText) point(lastInView, lastInView);
  else point(cursor.row, cursor.column);
}

export function hideMap() {
  frame.hidden = true;
  $("cell").textContent = "";
}

function shortened(token) {
  const characters = [...token];
  return characters.length > LONGEST_LABEL ? `${characters.slice(0, LONGEST_LABEL - 1).join("")}…` : token;
}

function layOut() {
  if (frame.hidden) return;
  pen.font = font;
  margin = Math.ceil(Math.max(...tokens.map((token) => pen.measureText(shortened(token)).width))) + 2 * LABEL_GAP;
  const room = Math.min(frame.clientWidth, parseFloat(getComputedStyle(frame).maxHeight)) - margin;
  cell = clamp(Math.floor(room / tokens.length), SMALLEST_CELL, LARGEST_CELL);
  const side = margin + tokens.length * cell;
  sheet.style.width = sheet.style.height = `${side}px`;
  canvas.style.width = `${Math.min(side, frame.clientWidth)}px`;
  canvas.style.height = `${Math.min(side, frame.clientHeight)}px`;
  draw();
}

function point(row, column) {
  cursor.row = clamp(row, 0, tokens.length - 1);
  cursor.column = clamp(column, 0, cursor.row);
  const share = percent(weights[cursor.row][cursor.column]);
  $("cell").textContent = `“${tokens[cursor.row]}” attends to “${tokens[cursor.column]}”: ${share}`;
  draw();
}

// The indices of the cells that show in `length` pixels from `start`.
function cellsInView(start, length) {
  return [...tokens.keys()].slice(Math.max(0, Math.floor(start / cell)), Math.ceil((start + length) / cell));
}

function draw() {
  if (frame.hidden) return;
  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  pen.scale(devicePixelRatio, devicePixelRatio);
  scrolled = { left: frame.scrollLeft, top: frame.scrollTop };
  const rows = cellsInView(scrolled.top, height - margin);
  const columns = cellsInView(scrolled.left, width - margin);
  const x = (column) => margin + column * cell - scrolled.left;
  const y = (row) => row * cell - scrolled.top;

  pen.fillStyle = getComputedStyle(canvas).color;
  for (const row of rows) {
    for (const column of columns.filter((column) => column <= row)) {
      pen.globalAlpha = 0.05 + 0.95 * Math.sqrt(weights[row][column]); // The root keeps small weights visible.
      pen.fillRect(x(column), y(row), cell - 1, cell - 1);
    }
  }
  const ink = getComputedStyle(frame).color;
  Object.assign(pen, { globalAlpha: 1, fillStyle: ink, strokeStyle: ink, lineWidth: 2 });
  pen.strokeRect(x(cursor.column), y(cursor.row), cell - 1, cell - 1);

  pen.clearRect(0, 0, margin - 1, height);
  pen.clearRect(0, height - margin, width, margin);
  Object.assign(pen, { font, textAlign: "right", textBaseline: "middle" });
  for (const row of rows) pen.fillText(shortened(tokens[row]), margin - LABEL_GAP, y(row) + cell / 2);
  pen.rotate(-Math.PI / 2);
  for (const column of columns) pen.fillText(shortened(tokens[column]), margin - height - LABEL_GAP, x(column) + cell / 2);
}

function revealCursor() {
  const [left, top] = [cursor.column * cell, cursor.row * cell];
  frame.scrollLeft = clamp(frame.scrollLeft, left + cell + margin - canvas.clientWidth, left);
  frame.scrollTop = clamp(frame.scrollTop, top + cell + margin - canvas.clientHeight, top);
}

canvas.addEventListener("mousemove", ({ offsetX, offsetY }) => {
  point(Math.floor((offsetY + frame.scrollTop) / cell), Math.floor((offsetX + frame.scrollLeft - margin) / cell));
});
frame.addEventListener("keydown", (event) => {
  const far = tokens.length;
  const steps = {
    ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], Home: [-far, -far], End: [far, far],
  };
  if (!(event.key in steps)) return;
  event.preventDefault();
  const [down, right] = steps[event.key];
  point(cursor.row + down, cursor.column + right);
  revealCursor();
});
frame.addEventListener("scroll", draw);
window.addEventListener("resize", layOut);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
