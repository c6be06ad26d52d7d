// A heat map to point at, by mouse or keyboard, with its legend.
import { gradient, ramp, themeColour } from "../colours.js";
import { savePng } from "../exports.js";
import { number, tensorName, whole } from "../text.js";
import { html, useEffect, useMemo, useRef, useState } from "../vendor/preact-htm.js";
import {
  cellAt,
  colourScale,
  FINITE,
  heldCells,
  isDeviation,
  MISSING,
  NOT_COMPARABLE,
  spotOf,
  startsOf,
  times,
} from "./heat_cells.js";
import { FADED, paint, rampOf } from "./heat_paint.js";

const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
const HINT = "Click a cell for its line; drag to zoom. Keys: arrows (with Shift, by ten) and Enter.";

function describe(cells, cell) {
  const place = `${tensorName(cell.layer)}, step ${whole(cell.step)}, rank ${cell.rank}`;
  if (cell.state === MISSING) return "Nothing was recorded here";
  const usual = cells.scale === "history" ? "its usual" : "the other ranks'";
  const remarks = [
    cell.state === FINITE && isDeviation(cells.scale) && `${times(cell.score)} of ${usual}`,
    cell.state === NOT_COMPARABLE && "no other rank has the same tensor, or the same shard of it",
    cell.pooled > 1 && `the worst of ${whole(cell.pooled)}`,
  ].filter(Boolean);
  return `${place}: ${cells.op} ${number(cell.value)}${remarks.length ? ` (${remarks.join("; ")})` : ""}`;
}

export function HeatGrid({ cells, frame, theme, focus, title, onPick, onZoom }) {
  const canvas = useRef();
  const scale = useMemo(() => colourScale(cells), [cells]);
  const held = useMemo(() => heldCells(cells), [cells]);
  const hasHeld = useMemo(() => held.some((source) => source >= 0), [held]);
  const spot = spotOf(cells, focus);
  const [pointed, setPointed] = useState();
  const [anchor, setAnchor] = useState();
  useEffect(() => paint(canvas.current, cells, held, frame, scale, theme, spot), [frame, theme, spot?.row]);

  const within = (row, column) => ({
    row: Math.min(cells.rows - 1, Math.max(0, row)),
    column: Math.min(cells.columns - 1, Math.max(0, column)),
  });
  const cursor = pointed && within(pointed.row, pointed.column);
  const under = ({ offsetX, offsetY }) =>
    within(Math.floor((offsetY - frame.top) / frame.rowHeight), Math.floor((offsetX - frame.left) / frame.columnWidth));
  const pick = ({ row, column }) => cellAt(cells, row, column).state !== MISSING && onPick(cellAt(cells, row, column));
  const release = (event) => {
    const end = under(event);
    setAnchor(undefined);
    if (!anchor) return;
    const stretch = (key, edges) =>
      Math.abs(end[key] - anchor[key]) > 1 && [
        edges[Math.min(end[key], anchor[key])],
        edges[Math.max(end[key], anchor[key]) + 1] - 1,
      ];
    const chosen = {
      [cells.x]: stretch("column", startsOf(cells, "x")),
      [cells.y]: stretch("row", startsOf(cells, "y")),
    };
    if (chosen.step || chosen.layer) onZoom(chosen);
    else pick(end);
  };
  const press = (event) => {
    const [from, move] = [cursor ?? spot ?? within(0, 0), MOVES[event.key]];
    const pace = event.shiftKey ? 10 : 1;
    if (move) setPointed(within(from.row + pace * move[0], from.column + pace * move[1]));
    else if (event.key === "Enter") pick(from);
    else return;
    event.preventDefault();
  };
  const outline = (one, other = one) => ({
    left: `${frame.left + frame.columnWidth * Math.min(one.column, other.column)}px`,
    top: `${frame.top + frame.rowHeight * Math.min(one.row, other.row)}px`,
    width: `${frame.columnWidth * (1 + Math.abs(one.column - other.column))}px`,
    height: `${frame.rowHeight * (1 + Math.abs(one.row - other.row))}px`,
  });
  const colours = ramp(rampOf(cells.scale, theme));
  const legend = () => [
    ...scale.labels.map((label, index) => ({ label, colour: `rgb(${colours[Math.round(127.5 * index)]})` })),
    { label: "NaN", colour: themeColour("nan") },
    { label: "Inf", colour: themeColour("inf") },
  ];
  return html`
    <div class="heat-legend">
      <output aria-live="polite" class=${cursor ? "" : "quiet"}>${cursor ? describe(cells, cellAt(cells, cursor.row, cursor.column)) : HINT}</output>
      <span class="ramp" style=${{ backgroundImage: gradient(rampOf(cells.scale, theme)) }}>
        ${scale.labels.map((label) => html`<span>${label}</span>`)}
      </span>
      <ul class="legend">
        <li><i class="nan" />NaN</li><li><i class="inf" />Inf</li><li><i class="missing" />missing</li>
        ${hasHeld && html`<li><i class="held" style=${{ background: `rgb(${colours[200]})`, opacity: FADED }} />faded: as the last cell with a record</li>`}
        ${cells.states.includes(NOT_COMPARABLE) && html`<li><i class="alone" />no peer</li>`}
      </ul>
      <button class="small" aria-label="Save the heat map as PNG" onClick=${() => savePng(title, canvas.current, legend())}>PNG</button>
    </div>
    <div class="heat">
      <canvas ref=${canvas} tabindex="0" role="application" aria-label="${title} by ${cells.y} and ${cells.x}. ${HINT}"
        style=${{ width: `${frame.width}px`, height: `${frame.height}px` }}
        onPointerMove=${(event) => setPointed(under(event))}
        onPointerLeave=${() => setPointed(undefined)}
        onPointerDown=${(event) => {
          if (event.button || event.ctrlKey) return;
          event.target.setPointerCapture(event.pointerId);
          setAnchor(under(event));
        }}
        onPointerUp=${release} onKeyDown=${press} />
      ${spot && html`<span class="spot" style=${outline(spot)} />`}
      ${cursor && html`<span class="cursor" style=${outline(cursor, anchor)} />`}
    </div>`;
}
