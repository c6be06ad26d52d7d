// A chart of recorded series, of this run and of the overlaid one.
import { address, useAnswer } from "../api.js";
import { lineColour, themeColour } from "../colours.js";
import { runName } from "../text.js";
import { html } from "../vendor/preact-htm.js";
import { Chart } from "./chart.js";

export const spanOf = ({ first, last }) => ({ first, last });

export const marksOf = (report) =>
  report.incidents.filter(({ abandoned }) => !abandoned).map(({ id, step, severity }) => ({ id, step, severity }));

export const withoutBand = ({ low, high, others, ...line }) => line;

export const overlayLabel = (other) => other.name ?? runName(other);

/** `wanted` has `kind`, `op`, `name`, `rank`, `label` and perhaps `onRemove`. One series alone gets its band and peers. */
export function SeriesChart({ page, wanted, span, ...chart }) {
  const { run, other, theme, version } = page;
  const has = (report, { kind, op }) => report.ops[kind]?.includes(op);
  const url = (id, { kind, op, name, rank }) => address("series", { run: id, kind, op, name, rank, ...span });
  const overlaid = other && wanted.every((one) => has(other.report, one)) ? wanted : [];
  const own = useAnswer(
    wanted.map((one) => url(run, one)),
    version,
  );
  const theirs = useAnswer(
    overlaid.map((one) =>
      url(other.id, { ...one, rank: other.report.checked.ranks.includes(one.rank) ? one.rank : undefined }),
    ),
    version,
  );
  const [answers, overlays] = [own, theirs].map(({ data, isCurrent }) => (isCurrent ? data : []));
  const lines = [
    ...Object.entries((wanted.length === 1 && answers[0]?.others) || {}).map(([label, values]) => ({
      label,
      values,
      steps: answers[0].steps,
      colour: themeColour("faint"),
      isFaint: true,
    })),
    ...answers.map((answer, index) => ({
      ...(answer.error ? { steps: [], values: [] } : wanted.length === 1 ? answer : withoutBand(answer)),
      label: wanted[index].label,
      onRemove: wanted[index].onRemove,
      colour: lineColour(index),
    })),
    ...overlays.flatMap((answer, index) => {
      const [label, colour] =
        wanted.length === 1 ? ["", lineColour(1)] : [`${wanted[index].label} in `, lineColour(index)];
      return answer.error ? [] : { ...withoutBand(answer), label: label + overlayLabel(other), colour, isDashed: true };
    }),
  ];
  const absence = !own.isCurrent ? "Loading…" : (answers.find((answer) => answer.error)?.error ?? chart.absence);
  return html`<${Chart} ...${chart} lines=${lines} span=${span} theme=${theme} absence=${absence} />`;
}
