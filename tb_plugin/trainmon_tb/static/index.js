// The TRAINMON tab: the ranked incidents of one run. Text from files goes in as text, never as markup.

const STYLE = `
  body { font: 15px/1.5 system-ui, sans-serif; margin: 24px; color: #212121; background: #fff; }
  body.dark { color: #eee; background: #303030; }
  h1 { font-size: 20px; margin: 0; }
  h2 { font-size: 16px; margin: 0; }
  p { margin: 4px 0; max-width: 70em; }
  button { margin: 4px 8px 4px 0; }
  article { border-left: 4px solid #e69f00; margin: 20px 0; padding: 2px 14px; }
  article.critical { border-color: #d55e00; }
`;

function element(tag, ...children) {
  const node = document.createElement(tag);
  node.append(...children);
  return node;
}

function incidentCard(incident) {
  const { severity, rule, step, rank, kind, name } = incident;
  const card = element(
    "article",
    element("h2", `${severity}: ${rule} at step ${step}, rank ${rank}: ${kind} ${name}`),
    element("p", incident.message),
    element("p", element("b", "Try: "), incident.advice),
    element("p", `Findings: ${incident.count}, up to step ${incident.last_step}, on ranks ${incident.ranks.join(", ")}.`),
  );
  card.className = severity;
  return card;
}

function reportView(report, show) {
  const { rules, steps, ranks } = report.checked;
  const total = report.total_incidents;
  const range = steps ? `steps ${steps.first} to ${steps.last}` : "no steps";
  const otherRuns = report.other_runs.map((run) => {
    const button = element("button", run);
    button.addEventListener("click", () => show(run));
    return button;
  });
  return [
    element("h1", total ? `${total} incident${total > 1 ? "s" : ""} in run ${report.run}` : `No incidents in run ${report.run}`),
    element("p", `Checked ${range} on ${ranks.length} rank${ranks.length > 1 ? "s" : ""} with ${rules.join(", ")}.`),
    element("p", otherRuns.length ? "Other runs: " : "", ...otherRuns),
    ...report.incidents.map(incidentCard),
    ...report.not_observed.map(({ name, reason }) => element("p", `Not observed: ${name}: ${reason}`)),
    ...report.notes.map((note) => element("p", `Note: ${note}`)),
  ];
}

export async function render() {
  document.head.append(element("style", STYLE));
  const host = window.parent.document.body;
  const followTheme = () => document.body.classList.toggle("dark", host.classList.contains("dark-mode"));
  new MutationObserver(followTheme).observe(host, { attributeFilter: ["class"] });
  followTheme();

  const main = document.body.appendChild(element("main", "Reading the run..."));
  async function show(run) {
    if (window.frameElement) window.frameElement.reload = () => show(run);
    try {
      const report = await (await fetch(run ? `incidents?${new URLSearchParams({ run })}` : "incidents")).json();
      main.replaceChildren(...(report.error ? [element("p", report.error)] : reportView(report, show)));
    } catch (error) {
      main.replaceChildren(element("p", `The run could not be read: ${error.message}`));
    }
  }
  await show();
}
