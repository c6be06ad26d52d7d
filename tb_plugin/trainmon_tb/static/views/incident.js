// One incident: what happened, what to try, its series, and its chain of tensors.
import { address, useAnswer } from "../api.js";
import { markOf } from "../incidents.js";
import { counted, launchOf, number, ranges, subjectOf, tensorName, whole } from "../text.js";
import { html } from "../vendor/preact-htm.js";
import { chartHeight } from "../widgets/chart.js";
import { Severity } from "../widgets/controls.js";
import { ownLabel, SeriesChart, spanOf } from "../widgets/lines.js";
import { Resume, Stack } from "./evidence.js";

const LOSS = { kind: "scalars", op: "value", name: "loss" };
const STATES = { good: "good", origin: "origin", bad: "followed" };

/** The chosen incident's links; the one in focus; and the steps around it. */
export function useFocus({ run, incident, view, version }) {
  const url = incident && address("chain", { run, incident: incident.id });
  const { data, isCurrent, error } = useAnswer(url, `${version} ${incident?.count}`);
  const links = (isCurrent && data) || [];
  const link = links[Number(view.link)] ?? links.find(({ state }) => state === "origin");
  const [first, last] = link?.around ?? [];
  const span = spanOf("first" in view || "last" in view ? view : { first, last });
  return { links, link, span, error, isReady: !incident || isCurrent };
}

export function Incident({ page }) {
  const { incident, change, report, view } = page;
  const { links, link, span, error } = useFocus(page);
  const origin = links.find(({ state }) => state === "origin");
  // An incident that has no series of its own is shown on the loss.
  const hasLoss = link && !incident.abandoned && report.scalars.includes("loss");
  const line = link?.line ? { ...link.line, kind: link.kind, rank: link.rank } : hasLoss && LOSS;
  const wanted = line ? [{ ...line, label: line === LOSS ? ownLabel(page) : `rank ${line.rank}` }] : [];
  const title = line ? `${line.kind} ${tensorName(line.name)}: ${line.op}` : "Series";
  const absence = incident.abandoned
    ? `The curves show the steps that replaced these, and no longer those of ${launchOf(incident)}.`
    : link && report.indexing.version
      ? "The CSV files have no rows of this tensor here."
      : "Indexing…";
  const level = line?.name === "loss" && origin?.chance ? { label: "chance", value: origin.chance } : undefined;
  const place = [
    `step ${whole(incident.step)}`,
    incident.micro_step !== null && `micro step ${incident.micro_step}`,
    `rank ${incident.rank}`,
    report.launches.length > 1 && launchOf(incident),
  ];
  const extent = `${counted(incident.count, "finding")} up to step ${whole(incident.last_step)}`;
  const among = { tab: "heatmap", first: span.first, last: view.last ?? (report.is_open ? undefined : span.last) };
  const chart = html`
    <${SeriesChart} page=${page} id="incident" wanted=${wanted} span=${span} title=${title} height=${chartHeight(0.26)}
      absence=${error ?? absence} marks=${[markOf(incident)]} level=${level} onZoom=${change} />
    <div class="controls">
      ${!page.isReport && link?.line && html`<button onClick=${() => change(among)}>Show among all layers</button>`}
      ${line && html`<button onClick=${() => change({ first: 0, last: undefined })}>Show all steps</button>`}
    </div>`;
  const item = (one, index) => html`
    <li class=${one.state}><button aria-current=${one === link} onClick=${() => change({ link: index, kind: undefined, op: undefined, lines: undefined })}>
      <span class="state">${STATES[one.state]}</span>
      <span><code>${subjectOf(one)}</code> <span class="quiet">${placeOf(one, incident)}</span></span>
      <span class="value">${one.value !== null && `${one.op === "value" ? "" : one.op} ${number(one.value)}`}</span>
    </button></li>`;
  return html`
    <section class="card incident" aria-label="The chosen incident">
      <div class="heading">
        <h2><${Severity} severity=${incident.severity} /> ${incident.rule} at ${place.filter(Boolean).join(", ")}</h2>
        <span class="quiet">${extent}, on ${incident.ranks.length > 1 ? "ranks" : "rank"} ${ranges(incident.ranks)}</span>
      </div>
      <p class="message">${incident.message}</p>
      ${incident.candidates.length > 0 && html`<p><b>Among:</b> ${incident.candidates.join(", ")}</p>`}
      <p class="advice"><b>Try:</b> ${incident.advice}</p>
      <div class="evidence">
        <div>${origin?.stack ? html`<${Stack} origin=${origin} />` : chart}</div>
        <div>
          ${origin?.resume?.rows.length > 0 && html`<${Resume} resume=${origin.resume} />`}
          <h3>In the order of execution</h3>
          <ol class="chain">${links.map(item)}</ol>
        </div>
      </div>
    </section>`;
}

function placeOf(link, incident) {
  const differs = (key) => link[key] !== undefined && link[key] !== incident[key];
  const parts = [
    link.kind,
    differs("rule") && link.rule,
    differs("step") && `step ${whole(link.step)}`,
    differs("micro_step") &&
      link.micro_step !== null &&
      link.micro_step !== (incident.micro_step ?? 0) &&
      `micro step ${link.micro_step}`,
    differs("rank") && `rank ${link.rank}`,
  ];
  return parts.filter(Boolean).join(", ");
}
