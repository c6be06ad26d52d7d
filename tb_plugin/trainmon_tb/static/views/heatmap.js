// One statistic over any two of step, layer and rank, and a chart of the cells that were clicked.
import { address, useAnswer } from "../api.js";
import { listIn } from "../host.js";
import { marksOf } from "../incidents.js";
import { kindName, tensorName } from "../text.js";
import { html, useMemo } from "../vendor/preact-htm.js";
import { Search, Select, StepInput, useWidth } from "../widgets/controls.js";
import { decode } from "../widgets/heat_cells.js";
import { HeatGrid } from "../widgets/heat_grid.js";
import { frameOf } from "../widgets/heat_paint.js";
import { SeriesChart, spanOf } from "../widgets/lines.js";
import { useFocus } from "./incident.js";

const AXES = ["step", "layer", "rank"];
const SCALES = [
  ["value", "value"],
  ["log", "log of the magnitude"],
  ["history", "against its own history"],
  ["peers", "against the other ranks"],
];
const MOST_LINES = 6;
const MOST_ROWS = 180;
// Each column gets a few pixels, so that none is lost in drawing.
const COLUMN_PIXELS = 3;

const among = (choices, ...wanted) => wanted.find((one) => choices.includes(one)) ?? choices[0];

/** What the URL says, and for the rest what suits the chosen incident. */
function settingsOf({ view, report, incident }, link) {
  const ofTensors = link?.line && link.kind !== "scalars" ? link : undefined;
  const kind = among(Object.keys(report.ops), view.kind, ofTensors?.kind, "grad_unreduced");
  const own = ofTensors?.kind === kind ? ofTensors : undefined;
  const op = among(report.ops[kind] ?? [], view.op, own?.line.op, "rms", "norm");
  const x = among(AXES, view.x);
  const y = among(
    AXES.filter((axis) => axis !== x),
    view.y,
    "layer",
  );
  const suited = { rank_outlier: "peers", spike: "history", non_finite: "history" }[incident?.rule];
  const scale = among(
    SCALES.map(([key]) => key),
    view.scale,
    suited,
    "log",
  );
  const focus = own && { layer: own.line.name, step: own.step, rank: own.rank };
  return { kind, op, x, y, scale, focus };
}

const linesOf = (view, kind, op, focus) =>
  listIn(view.lines, focus ? [[kind, op, focus.layer, focus.rank]] : []).filter(
    (line) => Array.isArray(line) && typeof line[2] === "string",
  );

export function HeatMap({ page }) {
  const { view, change, report, run } = page;
  const { link, isReady } = useFocus(page);
  const span = spanOf(view);
  const [box, width] = useWidth();
  const { kind, op, x, y, scale, focus } = settingsOf(page, link);
  const { search, rank, first_layer, last_layer } = view;
  const size = { width: Math.max(1, Math.floor((width - 300) / COLUMN_PIXELS)), height: MOST_ROWS };
  const query = { run, kind, op, x, y, scale, search, rank, first_layer, last_layer, ...span, ...size };
  const answer = useAnswer(isReady && kind && width > 0 && address("heatmap", query), page.version);
  const cells = useMemo(() => answer.data && { ...decode(answer.data), x, y, scale, op }, [answer.data]);
  const frame = useMemo(() => cells?.states.length && frameOf(cells, width, focus), [cells, width, focus?.layer]);

  const lines = linesOf(view, kind, op, focus);
  const setLines = (next) => change({ lines: JSON.stringify(next.slice(-MOST_LINES)) });
  const addLine = (cell) => {
    const added = [kind, op, cell.layer, cell.rank];
    setLines([...lines.filter((line) => String(line) !== String(added)), added]);
  };
  const wanted = lines.map((line) => ({
    ...Object.fromEntries(["kind", "op", "name", "rank"].map((key, index) => [key, line[index]])),
    label: `${tensorName(line[2])} (${line[0]} ${line[1]}, rank ${line[3]})`,
    onRemove: () => setLines(lines.filter((one) => one !== line)),
  }));
  const allLayers = { first_layer: undefined, last_layer: undefined };
  const zoom = ({ step, layer }) =>
    change({
      ...(step && { first: step[0], last: step[1] }),
      ...(layer && {
        first_layer: Number(first_layer ?? 0) + layer[0],
        last_layer: Number(first_layer ?? 0) + layer[1],
      }),
    });
  const select = (label, key, value, choices, more) =>
    html`<${Select} label=${label} value=${value} choices=${choices} onChange=${(next) => change({ [key]: next || undefined, ...more?.(next) })} />`;
  const title = `${kind} ${op}`;
  return html`
    <section class="card" aria-label="Heat map">
      <div class="controls">
        ${select(
          "Kind",
          "kind",
          kind,
          Object.keys(report.ops).map((one) => [one, kindName(one)]),
          () => allLayers,
        )}
        ${select("Statistic", "op", op, report.ops[kind] ?? [])}
        ${select("Colour", "scale", scale, SCALES)}
        ${select("Across", "x", x, AXES, (next) => ({ y: next === y ? x : y }))}
        ${select("Down", "y", y, AXES, (next) => ({ x: next === x ? y : x }))}
        ${select("Rank", "rank", rank ?? "", [["", "all"], ...report.checked.ranks.map(String)])}
        <${StepInput} label="From step" value=${span.first} onChange=${(first) => change({ first })} />
        <${StepInput} label="To step" value=${span.last} onChange=${(last) => change({ last })} />
        <${Search} label="Layers" hint="search by name" value=${search} onChange=${(next) => change({ search: next, ...allLayers }, true)} />
        <button onClick=${() => change({ first: undefined, last: undefined, ...allLayers })}>Zoom out</button>
      </div>
      <div ref=${box} aria-busy=${!answer.isCurrent}>
        ${
          cells?.states.length
            ? html`<${HeatGrid} cells=${cells} frame=${frame} theme=${page.theme} focus=${focus} title=${title} onPick=${addLine} onZoom=${zoom} />`
            : html`<p class="absence tall">${answer.error ?? absenceOf(page, kind, cells)}</p>`
        }
      </div>
    </section>
    <section class="card" aria-label="Lines">
      <${SeriesChart} page=${page} id="cells" wanted=${wanted} span=${span} title="Chosen cells" height=${180} onZoom=${change}
        ...${frame && x === "step" ? { gutter: frame.left, range: [cells.step_starts[0] - 0.5, cells.step_starts.at(-1) - 0.5] } : {}} marks=${marksOf(page)} absence="Click a cell to see its line here." />
    </section>`;
}

function absenceOf(page, kind, cells) {
  if (page.isIndexing) return "Indexing…";
  if (!kind) return "This run has no CSV rows.";
  if (!cells) return "Loading…";
  return cells.axes.layer.length
    ? "These steps have no rows of this kind, as not every step is written. Zoom out to see those that are."
    : "No layer was recorded under that name.";
}
