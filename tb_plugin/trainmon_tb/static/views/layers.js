// Which layer is off: sizes against depth at one step, with a line for each role.
import { address, useAnswer } from "../api.js";
import { lineColour } from "../colours.js";
import { number, tensorName, whole } from "../text.js";
import { html } from "../vendor/preact-htm.js";
import { Chart, chartHeight } from "../widgets/chart.js";
import { Search, Select, StepInput } from "../widgets/controls.js";
import { times } from "../widgets/heat_cells.js";

const PANELS = [
  ["activations", "Activation size", "activations"],
  ["gradients", "Gradient size", "gradients"],
  ["updates", "Update ratio", "parameters"],
];
const MOST_ROLES = 24;
// A layer stands out if it is this many doublings from the median of the nearest layers of its role.
const [LEAST_DOUBLINGS, NEIGHBOURS, MOST_NAMED] = [2, 3, 3];

function lineOf(points, placeOf) {
  const placed = points.map(([depth, , value]) => ({ at: placeOf(depth), value: Number(value) }));
  const known = placed.filter(({ at }) => at !== undefined).sort((a, b) => a.at - b.at);
  const where = (test) => known.filter(({ value }) => test(value)).map(({ at }) => at);
  return {
    steps: known.map(({ at }) => at),
    values: known.map(({ value }) => (Number.isFinite(value) ? value : null)),
    nans: where(Number.isNaN),
    infs: where((value) => Math.abs(value) === Infinity),
  };
}

/** Return the layers that are furthest from their role, with the distance in doublings. NaN and Inf are the furthest. */
function furthest(roles) {
  const found = roles.flatMap(([role, points]) =>
    points.map(([, label, given], index) => {
      const value = Number(given);
      if (!Number.isFinite(value)) return { label, far: Infinity, text: number(value) };
      const near = points.slice(Math.max(0, index - NEIGHBOURS), index + NEIGHBOURS + 1);
      const sizes = near.map((point) => Number(point[2])).filter(Number.isFinite);
      const usual = sizes.sort((a, b) => a - b)[(sizes.length - 1) >> 1];
      if (sizes.length < 3 || role.startsWith("other ") || !usual) return { far: 0 };
      const doublings = Math.log2(value / usual);
      return { label, far: Math.min(Math.abs(doublings), 99), text: value ? times(doublings) : "zero" };
    }),
  );
  return found.filter(({ far }) => far >= LEAST_DOUBLINGS).sort((a, b) => b.far - a.far || 0);
}

function Panel({ page, id, title, source, answers }) {
  const { view, other } = page;
  const [own, theirs] = answers.map((answer) => answer.panels?.[id]);
  const words = (view.role ?? "").toLowerCase().split(/\s+/);
  const roles = (own?.roles ?? []).filter(([role]) => words.every((word) => role.toLowerCase().includes(word)));
  const depthOf = new Map(own?.blocks.map((block, depth) => [block, depth]));
  const overlaid = new Map(other && theirs?.op === own?.op ? theirs?.roles : []);
  const lines = roles.slice(0, MOST_ROLES).flatMap(([role, points]) => {
    const colour = lineColour(own.roles.findIndex(([one]) => one === role));
    const line = { ...lineOf(points, (depth) => depth), label: role, colour, owner: page.name };
    const onPick = () => page.change({ role: view.role === role ? undefined : role });
    // The layers outside the blocks have nothing in common, so no line joins them.
    line.isDotted = role.startsWith("other ") && own.roles.some(([one]) => !one.startsWith("other "));
    if (!overlaid.has(role)) return { ...line, onPick };
    const twin = lineOf(overlaid.get(role), (depth) => depthOf.get(theirs.blocks[depth]));
    return [
      { ...line, onPick, twin },
      { ...twin, colour, owner: other.name, isDashed: true, isDotted: line.isDotted, isUnlisted: true },
    ];
  });
  const odd = furthest(roles);
  const isWaiting = !answers.length || page.isIndexing;
  const absence = own ? "No role fits this search." : `The run has none of this. Add "${source}" to collect.`;
  return html`
    <section class="card" aria-label=${title}>
      <${Chart} page=${page} id=${id} lines=${lines} places=${own?.blocks.map(tensorName)} height=${chartHeight(0.24)}
        title=${own ? `${title}: ${own.kind} ${own.op} at ${own.is_sentinel ? "sentinel " : ""}step ${whole(own.step)}` : title}
        absence=${isWaiting ? "Indexing…" : (answers[0].error ?? absence)} />
      <p class="quiet">
        ${odd.length > 0 && html`<b class="severity warning">Furthest from their role:</b> `}
        ${odd.slice(0, MOST_NAMED).map(({ label, text }, index) => html`${index > 0 && ", "}<code>${tensorName(label)}</code> ${text}`)}
        ${odd.length > MOST_NAMED && `, and ${whole(odd.length - MOST_NAMED)} more. `}
        ${roles.length > MOST_ROLES && ` These are the first ${MOST_ROLES} of ${whole(roles.length)} roles; search for the others.`}
        ${overlaid.size > 0 && ` Dashed: ${other.name}, at step ${whole(theirs.step)}.`}
      </p>
    </section>`;
}

export function Layers({ page }) {
  const { run, other, view, change, report } = page;
  const url = (id, step) => address("layers", { run: id, step, rank: view.rank });
  const { data: own } = useAnswer([url(run, view.step)], page.version);
  const { first = 0, last = 0 } = own?.[0] ?? {};
  // An overlay is asked for the step that this run shows, which may be before the chosen one.
  const shown = Math.max(0, ...Object.values(own?.[0].panels ?? {}).map(({ step }) => step));
  const { data: theirs = [] } = useAnswer(other && own && [url(other.id, shown)], page.version);
  const answers = own ? [...own, ...theirs] : [];
  return html`
    <div class="controls">
      <label class="slider">Step
        <input type="range" min=${first} max=${last} value=${view.step ?? last}
          onInput=${({ target }) => change({ step: target.value }, true)} />
      </label>
      <${StepInput} label="At step" hint="latest" value=${view.step} onChange=${(step) => change({ step })} />
      <${Select} label="Rank" value=${view.rank ?? ""} choices=${[["", "the largest"], ...report.checked.ranks.map(String)]}
        onChange=${(rank) => change({ rank: rank || undefined })} />
      <${Search} label="Roles" hint="such as q_proj" value=${view.role} onChange=${(role) => change({ role }, true)} />
    </div>
    ${PANELS.map(([id, title, source]) => html`<${Panel} page=${page} id=${id} title=${title} source=${source} answers=${answers} />`)}`;
}
