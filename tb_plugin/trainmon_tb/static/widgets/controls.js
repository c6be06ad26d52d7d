// Labelled inputs, and small pieces that several views share.
import { html, useEffect, useRef, useState } from "../vendor/preact-htm.js";

/** `choices` are values, or pairs of value and text. */
export function Select({ label, value, choices, onChange }) {
  const pairs = choices.map((choice) => (Array.isArray(choice) ? choice : [choice, choice]));
  return html`
    <label>${label}
      <select aria-label=${label} value=${value} onChange=${(event) => onChange(event.target.value)}>
        ${pairs.map(([key, text]) => html`<option key=${key} value=${key}>${text}</option>`)}
      </select>
    </label>`;
}

export function StepInput({ label, value, onChange }) {
  const read = ({ target }) => onChange(/^\d+$/.test(target.value) ? target.value : undefined);
  // Not controlled, so that an answer that arrives does not undo what is being typed.
  const input = useRef();
  useEffect(() => {
    input.current.value = value ?? "";
  }, [value]);
  return html`<label>${label} <input ref=${input} type="number" min="0" placeholder="any" onChange=${read} /></label>`;
}

export const Progress = ({ label, job }) =>
  html`<label class="quiet">${label} <progress max=${job.total || 1} value=${job.done} /></label>`;

const SHAPES = { critical: "◆", warning: "▲", info: "●" };

export const Severity = ({ severity }) =>
  html`<span class="severity ${severity}"><span aria-hidden="true">${SHAPES[severity]}</span> ${severity}</span>`;

/** A ref for an element, and that element's width. */
export function useWidth() {
  const element = useRef();
  const [width, setWidth] = useState(0);
  useEffect(() => {
    // It is zero while another of TensorBoard's tabs shows.
    const observer = new ResizeObserver(
      ([{ contentRect }]) => contentRect.width && setWidth(Math.floor(contentRect.width)),
    );
    observer.observe(element.current);
    return () => observer.disconnect();
  }, []);
  return [element, width];
}
