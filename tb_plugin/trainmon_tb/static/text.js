// Numbers and names as they are shown.

/** About four significant digits. The routes spell non-finite numbers as strings. */
export function number(given) {
  if (given === null || given === undefined) return "–";
  const value = Number(given);
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "Inf" : "-Inf";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e6)) return value.toExponential(2).replace(/\.?0*e\+?/, "e");
  return size >= 1000 ? whole(Math.round(value)) : String(Number(value.toPrecision(4)));
}

export const whole = (value) => value.toLocaleString("en");

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export const tensorName = (name) => name.replace(/^(\d+:)?\./, "$1(model).") || "(model)";

export const subjectOf = ({ kind, name }) => (kind === "process" && !name ? "the process" : tensorName(name));

export const runName = (run) => (run.name ? `${run.name} (${run.label})` : run.label);

/** As in "0–3, 6". */
export function ranges(numbers) {
  const runs = [];
  for (const value of numbers) {
    if (runs.at(-1)?.[1] === value - 1) runs.at(-1)[1] = value;
    else runs.push([value, value]);
  }
  return runs.map(([first, last]) => (first === last ? first : `${first}–${last}`)).join(", ");
}

const KINDS = {
  actv: "activations",
  actv_grad: "activation gradients",
  grad_unreduced: "weight gradients before reduction",
  grad_reduced: "gradients the optimizer got",
  param_origin: "weights before the update",
  param_updated: "weights after the update",
  update: "relative updates",
};

export const kindName = (kind) => (Object.hasOwn(KINDS, kind) ? `${kind}: ${KINDS[kind]}` : kind);
