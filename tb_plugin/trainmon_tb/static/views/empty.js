// What a log folder with no run shows.
import { html } from "../vendor/preact-htm.js";

const SNIPPET = `from trainmon import TrainerMon

TrainerMon().set_monitor(model, optimizer)`;

export const Empty = ({ listing, reload }) => html`
  <main class="narrow">
    <h1>No monitor output here yet</h1>
    <p>
      There is no folder named like <code>Dec25_13-19-03-rank0-1a2b3c4d</code> in or just below
      ${" "}<code>${listing.logdirs.join(", ") || "the log folder"}</code>.
    </p>
    ${listing.notes.map((note) => html`<p class="notice">${note}</p>`)}
    <p>Add this to your training script, and start TensorBoard with <code>--logdir monitor_output</code>:</p>
    <pre>${SNIPPET}</pre>
    <p>msProbe's output works too. To see a run with a fault, try <code>trainmon demo</code>.</p>
    <button onClick=${reload}>Look again</button>
  </main>`;
