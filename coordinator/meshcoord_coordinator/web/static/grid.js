// The mesh on a canvas: a cell for each device, in row-major order.

import { axes, badge } from "./text.js";

const LARGEST_CELL = 48, USUAL_HEIGHT = 420, LABEL_HEIGHT = 16;
// Cells this small can't be seen alone, so the few in a state of their own get a ring.
const SMALL_CELL = 9, FEW = 128;

export class Grid {
  #canvas; #job; #layout; #marked = null;

  constructor(canvas) {
    this.#canvas = canvas;
  }

  show(job) {
    this.#job = job;
    this.draw();
  }

  mark(position) {
    this.#marked = position;
    this.draw();
  }

  // The device at these coordinates of the canvas, or null.
  at(x, y) {
    if (!this.#layout) return null;
    const { left, size, columns, group, gap } = this.#layout;
    const stride = group * size + gap;
    const within = Math.floor(((x - left) % stride) / size);
    const column = Math.floor((x - left) / stride) * group + Math.min(within, group - 1);
    const position = Math.floor(y / size) * columns + column;
    return x >= left && column < columns && position < this.#job.cells.length ? position : null;
  }

  corner(position) {
    const { left, size, columns, group, gap } = this.#layout;
    const column = position % columns;
    return [left + column * size + Math.floor(column / group) * gap, Math.floor(position / columns) * size];
  }

  draw() {
    if (!this.#job) return;
    const { cells, mesh, blamed, stateOf } = this.#job;
    const pen = this.#canvas.getContext("2d"), width = this.#canvas.parentElement.clientWidth;
    // With one axis, a row holds a run of positions on it.
    const label = (position) => axes(outerCoords(mesh, position)) + (Object.keys(mesh).length > 1 ? "" : "…");
    const font = "11px ui-monospace, monospace";
    pen.font = font;
    const left = Math.ceil(pen.measureText(label(cells.length - 1)).width) + 8;
    const { size, columns, rows } = (this.#layout = layOut(cells.length, mesh, left, width));

    const scale = devicePixelRatio, height = cells ? rows * size + 4 : 0;
    Object.assign(this.#canvas, { width: width * scale, height: height * scale });
    Object.assign(this.#canvas.style, { width: `${width}px`, height: `${height}px` });
    pen.scale(scale, scale);
    const style = getComputedStyle(this.#canvas), side = size > 3 ? size - (size > 14 ? 2 : 1) : size;

    const positions = {};
    for (let at = 0; at < cells.length; at++) (positions[cells[at]] ??= []).push(at);
    const kinds = Object.entries(positions).sort((a, b) => b[1].length - a[1].length);
    for (const [letter, alike] of kinds) {
      pen.fillStyle = pen.strokeStyle = colourOf(stateOf(letter));
      for (const position of alike) pen.fillRect(...this.corner(position), side, side);
      if (size < SMALL_CELL && alike.length <= FEW) this.#ring(pen, alike, 5);
    }
    pen.strokeStyle = style.getPropertyValue("--bad");
    this.#ring(pen, blamed, size < SMALL_CELL ? 5 : 0);
    pen.strokeStyle = style.getPropertyValue("--text");
    if (this.#marked !== null && this.#marked < cells.length) this.#ring(pen, [this.#marked], 1);

    Object.assign(pen, { font, fillStyle: style.getPropertyValue("--faint"), textBaseline: "top" });
    const every = 2 ** Math.max(0, Math.ceil(Math.log2(LABEL_HEIGHT / size)));
    for (let line = 0; line < rows && cells; line += every) {
      pen.fillText(label(line * columns), 0, line * size + Math.max(0, size / 2 - 6));
    }
  }

  #ring(pen, positions, margin) {
    const side = this.#layout.size + 2 * margin - 2;
    pen.lineWidth = 2;
    for (const position of positions) {
      const [x, y] = this.corner(position);
      pen.strokeRect(x - margin, Math.max(1, y - margin), side, side);
    }
  }
}

// A row holds whole groups along the last axis, and as many as make the cells largest.
function layOut(devices, mesh, left, width) {
  const last = Object.values(mesh).at(-1);
  const group = last > 0 && last <= 64 ? last : 8;
  let best;
  for (let columns = group; !best || columns < Math.min(devices + group, width); columns += group) {
    const groups = columns / group, rows = Math.ceil(devices / columns);
    const gap = groups === 1 || group === 1 ? 0 : devices > 4096 ? 1 : 4;
    const across = (width - left - 6 - gap * (groups - 1)) / columns;
    const size = Math.floor(Math.min(LARGEST_CELL, across, Math.max(3, USUAL_HEIGHT / rows)));
    // For cells of one size, a full last row looks better, and a low grid leaves room for the rest.
    const merit = size + (devices % columns ? 0 : 0.05) - Math.min(0.9, Math.max(8, rows) / 1000);
    if (!best || merit > best.merit) {
      best = { left, columns, rows, group, gap, merit, size: Math.max(1, size) };
    }
  }
  return best;
}

// Of a row's first cell. With several axes, the last one's is always 0, and so is left out.
function outerCoords(mesh, position) {
  const found = [];
  for (const [axis, size] of Object.entries(mesh).reverse()) {
    found.unshift([axis, position % size]);
    position = Math.floor(position / size);
  }
  const isCut = found.length > 1 && Object.values(mesh).at(-1) <= 64;
  return Object.fromEntries(isCut ? found.slice(0, -1) : found);
}

function colourOf(state) {
  const swatch = document.body.appendChild(badge(state));
  const colour = getComputedStyle(swatch).getPropertyValue("--colour");
  swatch.remove();
  return colour;
}
