// A line chart, with the expected band, and marks for incidents and for values that are not finite.
import { themeColour } from "../colours.js";
import { savePng } from "../exports.js";
import { number, whole } from "../text.js";
import { html, useEffect, useRef, useState } from "../vendor/preact-htm.js";
import uPlot from "../vendor/uplot.js";
import { useWidth } from "./controls.js";

const LOG_RATIO = 50;
const MARK_REACH = 8;

export const chartHeight = (share) => Math.round(share * Math.max(800, window.innerHeight));

/**
 * A line has `label`, `colour`, `steps` and `values`; it may have `nans`, `infs`, `low` and `high`, `isDashed` or `isFaint`.
 * A mark has `step`, `severity` and `id`.
 */
export function Chart({ title, lines, marks = [], chosen, height = 170, theme, span, onZoom, onMark, absence }) {
  const [box, width] = useWidth();
  const plot = useRef();
  const [wantsLog, setWantsLog] = useState();
  const [hovered, setHovered] = useState();
  const handlers = useRef();
  handlers.current = { onZoom, onMark };
  const numbers = lines.flatMap((line) => line.values).filter((value) => value !== null);
  const [low, high] = numbers.reduce(
    ([a, b], value) => [Math.min(a, value), Math.max(b, value)],
    [Infinity, -Infinity],
  );
  const canLog = low > 0 && numbers.length > 0;
  const isLog = canLog && (wantsLog ?? high > LOG_RATIO * low);
  const hasSteps = lines.some((line) => line.steps.length);

  useEffect(() => {
    if (!width || !hasSteps) return undefined;
    const settings = { width, height, isLog, marks, chosen, span, low, high, handlers, setHovered };
    plot.current = makePlot(box.current, lines, settings);
    return () => plot.current.destroy();
  }, [width, isLog, theme, JSON.stringify([lines, marks, chosen, span])]);

  const named = lines.filter((line, index) => !line.isFaint || lines.findIndex((one) => one.isFaint) === index);
  const faint = lines.filter((line) => line.isFaint);
  const labelOf = (line) => (line.isFaint && faint.length > 1 ? "other ranks" : line.label);
  const legend = named.map((line) => ({ label: labelOf(line), colour: line.colour }));
  const readout = (line) => (line.isFaint ? faint : [line]).map((one) => valueAt(one, hovered)).join(", ");
  return html`
    <figure class="chart">
      <figcaption>
        <b>${title}</b>
        ${hasSteps && canLog && html`<button class="small" aria-pressed=${isLog} onClick=${() => setWantsLog(!isLog)}>Log</button>`}
        ${hasSteps && html`<button class="small" aria-label="Save ${title} as PNG" onClick=${() => savePng(title, plot.current.ctx.canvas, legend)}>PNG</button>`}
      </figcaption>
      <div class="plot" style=${{ height: `${height}px` }}>
        <div ref=${box} role="img" aria-label="${title} by step" />
        ${!hasSteps && html`<p class="absence">${absence ?? "Nothing was recorded in these steps."}</p>`}
      </div>
      <ul class="legend">
        ${named.map(
          (line) => html`
            <li>
              <i style=${{ borderTop: `2px ${line.isDashed ? "dashed" : "solid"} ${line.colour}` }} />${labelOf(line)}
              ${hovered !== undefined && html` <b>${readout(line)}</b>`}
              ${line.onRemove && html`<button class="small" aria-label="Remove ${line.label}" onClick=${line.onRemove}>×</button>`}
            </li>`,
        )}
        ${lines.some((line) => line.low?.some(Boolean)) && html`<li><i class="band" />expected</li>`}
        ${lines.some((line) => line.nans?.length) && html`<li><i class="nan" />NaN</li>`}
        ${lines.some((line) => line.infs?.length) && html`<li><i class="inf" />Inf</li>`}
        ${hovered !== undefined && html`<li class="quiet">step ${whole(hovered)}</li>`}
      </ul>
    </figure>`;
}

function valueAt(line, step) {
  if (line.nans?.includes(step)) return "NaN";
  return line.infs?.includes(step) ? "Inf" : number(line.values[line.steps.indexOf(step)]);
}

function makePlot(element, lines, { width, height, isLog, marks, chosen, span, low, high, handlers, setHovered }) {
  const banded = lines.find((line) => line.low);
  const band = banded
    ? [banded.high, banded.low].map((ends) => ends.map((end) => (isLog && end <= 0 ? null : end)))
    : [];
  const data = uPlot.join([
    ...lines.map((line) => [line.steps, line.values]),
    ...(banded ? [[banded.steps, ...band]] : []),
  ]);
  const [first, last] = [span?.first ?? data[0][0], span?.last ?? data[0].at(-1)].map(Number);
  const [from, to] = [Math.max(first, data[0][0]), Math.min(last, data[0].at(-1))];
  const axis = {
    stroke: themeColour("quiet"),
    grid: { stroke: themeColour("grid"), width: 1 },
    ticks: { show: false },
    font: "11px system-ui, sans-serif",
  };
  const plot = new uPlot(
    {
      width,
      height,
      padding: [14, 14, 0, 0],
      legend: { show: false },
      cursor: {
        y: false,
        points: { show: false },
        drag: { x: Boolean(handlers.current.onZoom), y: false, setScale: false },
      },
      scales: {
        x: { time: false, range: from < to ? [from, to] : [from - 1, from + 1] },
        y: { distr: isLog ? 3 : 1, range: verticalRange(low, high, isLog) },
      },
      axes: [
        {
          ...axis,
          size: 24,
          incrs: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power)),
        },
        {
          ...axis,
          size: 58,
          space: 26,
          ...(isLog && { splits: (_, __, least, most) => logTicks(least, most), filter: (_, ticks) => ticks }),
          values: (_, ticks) => ticks.map(number),
        },
      ],
      series: [
        {},
        ...lines.map((line) => ({
          stroke: line.colour,
          width: line.isFaint ? 1 : 1.6,
          dash: line.isDashed ? [5, 4] : undefined,
          points: { show: line.steps.length < 3, size: 5, fill: line.colour },
        })),
        ...band.map(() => ({ stroke: "transparent", points: { show: false } })),
      ],
      bands: banded ? [{ series: [lines.length + 1, lines.length + 2], fill: themeColour("band") }] : [],
      hooks: {
        draw: [(self) => drawMarks(self, lines, marks, chosen)],
        setCursor: [(self) => setHovered(self.cursor.idx === null ? undefined : data[0][self.cursor.idx])],
        setSelect: [
          (self) => {
            const { left, width: length } = self.select;
            const [start, end] = [left, left + length].map((x) => self.posToVal(x, "x"));
            if (length > 4) handlers.current.onZoom({ first: Math.max(0, Math.floor(start)), last: Math.ceil(end) });
          },
        ],
      },
    },
    data,
    element,
  );
  plot.over.addEventListener("click", (event) => {
    const mark = marks.find(({ step }) => Math.abs(plot.valToPos(step, "x") - event.offsetX) <= MARK_REACH);
    if (mark && plot.select.width <= 4) handlers.current.onMark?.(mark.id);
  });
  return plot;
}

// The band has no say: after a fault it can be far wider than the values.
function verticalRange(low, high, isLog) {
  if (low > high) return [0, 1];
  if (isLog) return [low / Math.max(1.2, (high / low) ** 0.06), high * Math.max(1.2, (high / low) ** 0.06)];
  const room = 0.12 * Math.max(high - low, 1e-4 * Math.abs(high)) || 1;
  return [low >= 0 ? Math.max(0, low - room) : low - room, high + room];
}

function logTicks(low, high) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const stride = Math.ceil((last - first) / 5);
  const powers = Array.from({ length: Math.ceil((last - first) / stride) + 1 }, (_, index) => first + index * stride);
  const ticks = powers.flatMap((power) => (last - first <= 2 ? [1, 2, 5] : [1]).map((n) => n * 10 ** power));
  return ticks.filter((tick) => tick >= low && tick <= high);
}

function drawMarks(plot, lines, marks, chosen) {
  const { ctx: pen, bbox } = plot;
  const unit = window.devicePixelRatio;
  const shown = (step) => step >= plot.scales.x.min && step <= plot.scales.x.max;
  const across = (step) => plot.valToPos(step, "x", true);
  const stepWidth = Math.max(3 * unit, Math.min(across(1) - across(0), 40 * unit));
  pen.save();
  for (const [key, colour, top] of [
    ["nans", "nan", 0],
    ["infs", "inf", 6],
  ]) {
    pen.fillStyle = themeColour(colour);
    for (const step of lines.flatMap((line) => line[key] ?? []).filter(shown)) {
      pen.fillRect(across(step) - stepWidth / 2, bbox.top + top * unit, stepWidth + 1, 5 * unit);
    }
  }
  for (const { step, severity, id } of marks.filter((mark) => shown(mark.step))) {
    const x = across(step);
    pen.fillStyle = pen.strokeStyle = themeColour(severity);
    pen.lineWidth = unit * (id === chosen ? 1.5 : 1);
    pen.setLineDash(id === chosen ? [] : [2 * unit, 3 * unit]);
    pen.globalAlpha = 0.55;
    pen.stroke(new Path2D(`M${x} ${bbox.top}v${bbox.height}`));
    pen.globalAlpha = 1;
    const outline = severity === "critical" ? [-5, -6, 5, -6, 5, 6] : [-5, 0, 5, -10, 5, 10];
    pen.fill(new Path2D(`M${x} ${bbox.top - unit}l${outline.map((length) => length * unit).join(" ")}z`));
  }
  pen.restore();
}
