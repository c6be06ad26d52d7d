// Draws a heat map's cells and axes on a canvas.
import { channelsOf, ramp, themeColour } from "../colours.js";
import { tensorName, whole } from "../text.js";
import { FINITE, INFINITE, isDeviation, NOT_A_NUMBER, NOT_COMPARABLE } from "./heat_cells.js";

const FONT = "11px system-ui, sans-serif";
const LINE = 13;
const LONGEST_LABEL = 44;
const LEAST_GLYPH = 8;
export const FADED = 0.8;

export const rampOf = (scale, theme) => (isDeviation(scale) ? theme : "rising");

/** A cell of several layers or ranks has the name of the one in `focus`, or else of its first, and a count of the rest. */
function labelsOf(cells, side, focus) {
  const [axis, edges] = [cells[side], cells[`${side}_edges`]];
  if (axis === "step") return cells.step_starts.slice(0, -1).map(whole);
  const text = { rank: (rank) => `rank ${rank}`, layer: tensorName }[axis];
  const cut = (label) => (label.length > LONGEST_LABEL ? `…${label.slice(1 - LONGEST_LABEL)}` : label);
  return edges.slice(0, -1).map((edge, index) => {
    const held = cells.axes[axis].slice(edge, edges[index + 1]);
    const name = cut(text(held.includes(focus?.[axis]) ? focus[axis] : held[0]));
    return held.length > 1 ? `${name} +${held.length - 1}` : name;
  });
}

/** Where the cells go in a canvas of that width. */
export function frameOf(cells, width, focus) {
  const pen = Object.assign(document.createElement("canvas").getContext("2d"), { font: FONT });
  const [xLabels, yLabels] = [labelsOf(cells, "x", focus), labelsOf(cells, "y", focus)];
  const widest = (labels) => Math.ceil(Math.max(...labels.map((label) => pen.measureText(label).width)));
  const isSlanted = cells.x === "layer";
  const left = Math.max(64, widest(yLabels) + 20, isSlanted ? 0.72 * widest(xLabels) : 0);
  // Tall enough to name every row, for as long as that fits a screen or so.
  const room = Math.max(400, window.innerHeight - 460);
  const rowHeight = Math.min(36, Math.max(cells.rows * LINE <= 1.4 * room ? LINE : 3, Math.floor(room / cells.rows)));
  const columnWidth = Math.min(cells.x === "step" ? Infinity : 160, (width - left - 16) / cells.columns);
  const bottom = isSlanted ? 0.72 * widest(xLabels) + 20 : 24;
  const frame = { left, top: 4, rowHeight, columnWidth, width, xLabels, yLabels, isSlanted };
  return { ...frame, height: 4 + rowHeight * cells.rows + bottom, xRoom: isSlanted ? 18 : widest(xLabels) + 28 };
}

function hatching(pen) {
  const tile = Object.assign(document.createElement("canvas"), { width: 6, height: 6 }).getContext("2d");
  tile.strokeStyle = themeColour("faint");
  tile.stroke(new Path2D("M0 6L6 0"));
  return pen.createPattern(tile.canvas, "repeat");
}

/** Return a canvas with one pixel for each cell, which is transparent where nothing was recorded. */
function pixelsOf(cells, held, scale, theme) {
  const { columns: width, rows: height, states, scores } = cells;
  const opaque = (channels) => [...channels, 255];
  const [card, colours] = [channelsOf(themeColour("card")), ramp(rampOf(cells.scale, theme))];
  const vivid = colours.map(opaque);
  // Steps may be recorded seldom, and thin lines in a field of hatching could not be read.
  const faded = colours.map((one) => opaque(one.map((channel, at) => FADED * channel + (1 - FADED) * card[at])));
  const names = { [INFINITE]: "inf", [NOT_A_NUMBER]: "nan", [NOT_COMPARABLE]: "faint" };
  const marks = Object.fromEntries(
    Object.entries(names).map(([state, name]) => [state, opaque(channelsOf(themeColour(name)))]),
  );
  const image = new ImageData(width, height);
  const shade = (index) => Math.round(255 * scale.share(scores[index]));
  states.forEach((state, index) => {
    const colour = state === FINITE ? vivid[shade(index)] : held[index] >= 0 ? faded[shade(held[index])] : marks[state];
    if (colour) image.data.set(colour, 4 * index);
  });
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

export function paint(canvas, cells, held, frame, scale, theme, spot) {
  const { left, top, rowHeight, columnWidth } = frame;
  const unit = window.devicePixelRatio;
  Object.assign(canvas, { width: frame.width * unit, height: frame.height * unit });
  const pen = canvas.getContext("2d");
  pen.scale(unit, unit);
  const edge = (column) => Math.round(left + column * columnWidth);
  pen.fillStyle = hatching(pen);
  pen.fillRect(edge(0), top, edge(cells.columns) - edge(0), rowHeight * cells.rows);

  pen.imageSmoothingEnabled = false;
  pen.drawImage(pixelsOf(cells, held, scale, theme), left, top, columnWidth * cells.columns, rowHeight * cells.rows);

  // Colour alone would not tell NaN and Inf from the ramp for every eye.
  const glyphs = { [INFINITE]: "∞", [NOT_A_NUMBER]: "×" };
  const hasGlyphs = Math.min(rowHeight, columnWidth) >= LEAST_GLYPH;
  Object.assign(pen, { font: FONT, textAlign: "center", textBaseline: "middle", fillStyle: themeColour("card") });
  cells.states.forEach((state, index) => {
    if (state !== INFINITE && state !== NOT_A_NUMBER) return;
    const x = left + columnWidth * ((index % cells.columns) + 0.5);
    const y = top + rowHeight * (Math.floor(index / cells.columns) + 0.5);
    if (hasGlyphs) pen.fillText(glyphs[state], x, y + 1);
    else if (state === NOT_A_NUMBER) pen.fillRect(Math.floor(x), Math.floor(y), 1, 1);
  });
  paintAxes(pen, cells, frame, spot);
}

function paintAxes(pen, cells, { left, top, rowHeight, columnWidth, xLabels, yLabels, isSlanted, xRoom }, spot) {
  const [yStride, xStride] = [Math.ceil(LINE / rowHeight), Math.ceil(xRoom / columnWidth)];
  const [quiet, text] = [themeColour("quiet"), themeColour("text")];
  pen.textAlign = "right";
  yLabels.forEach((label, row) => {
    // The incident's own row is always among those named.
    if ((row - (spot?.row ?? 0)) % yStride) return;
    Object.assign(
      pen,
      row === spot?.row ? { fillStyle: text, font: `bold ${FONT}` } : { fillStyle: quiet, font: FONT },
    );
    pen.fillText(label, left - 6, top + rowHeight * (row + 0.5) + 1, left - 6);
  });
  const roundStride = [1, 2, 5, 10, 20, 50, 100].find((stride) => stride >= xStride) ?? xStride;
  Object.assign(pen, { fillStyle: quiet, font: FONT, textAlign: isSlanted ? "right" : "center" });
  xLabels.forEach((label, column) => {
    // A cell of several steps is labelled at its start, and the labels fall on round steps.
    const length = cells.x === "step" ? cells.step_starts[1] - cells.step_starts[0] : 1;
    if ((column + (cells.x === "step" ? Math.floor(cells.step_starts[0] / length) : 0)) % roundStride) return;
    pen.save();
    pen.translate(left + columnWidth * (column + 0.5 / length), top + rowHeight * cells.rows + 12);
    pen.fillRect(0, -12, 1, 4);
    if (isSlanted) pen.rotate(-Math.PI / 4);
    pen.fillText(label, 0, 0);
    pen.restore();
  });
}
