// The table of programs, and what is known of the chosen one.
import { PARTS, partsOf } from "colours.js";
import { byId, count, duration, element, labelledStack, legend, range, shortTable, sourceText, stack, sum, tableOf } from "dom.js";
import { showOperations } from "operations.js";
import { showRoofline } from "roofline.js";
import { run } from "unpack.js";

const FIRST_PROGRAMS = 6;
const MOST_NOTES = 4;

const sharingName = Map.groupBy(run.programs, (program) => program.name);
const titleOf = ({ name, id }) => (sharingName.get(name).length > 1 ? `${name} (${id.slice(0, 6)})` : name);

function notes(title, texts = []) {
  const shown = texts.slice(0, MOST_NOTES).map((text) => `${title}: ${text}`);
  if (texts.length > MOST_NOTES) shown.push(`${title}: ${texts.length - MOST_NOTES} more, listed at the top of the page`);
  return shown.map((text) => element("p", { className: "note" }, text));
}

// For a run folder with no operations in it, and for the cheapest of very many programs.
function withoutOperations({ costliest_ops }) {
  if (!costliest_ops) return element("p", { className: "note" }, "To keep this page small, its operations are only in programs.jsonl.gz.");
  const columns = [
    { title: "Operation", cell: (op) => op.kind },
    { title: "Source", cell: (op) => sourceText(op.source) },
    { title: "Time, hidden or not", className: "number", cell: (op) => duration(op.seconds) },
  ];
  return element("div", {}, tableOf(columns, costliest_ops),
    element("p", { className: "note" }, "This run folder has only the costliest operations. Run the script again to see them all."));
}

export function showProgram(program) {
  byId("program").hidden = false;
  byId("program-title").textContent = `Operations of ${titleOf(program)}`;
  byId("program-notes").replaceChildren(
    element("p", {}, program.bottleneck),
    labelledStack("One run", partsOf(program.split), duration),
    ...notes("Outside the measured ground", program.outside_measured_ground),
    ...notes("Not priced", program.unpriced),
    ...notes("Assumed", program.assumed),
    ...notes("Condensed", program.is_condensed ? ["it is so long that like operations are merged, and their order is lost"] : []),
  );
  byId("operation-tools").hidden = !program.operations;
  if (program.operations) showOperations(program.operations);
  else byId("operations").replaceChildren(withoutOperations(program));
  showRoofline(program.operations ?? []);
}

export function showPrograms() {
  const columns = [
    { title: "Program", cell: (program) => element("button", { onclick: () => showProgram(program) }, titleOf(program)) },
    { title: "Runs", className: "number", cell: ({ runs }) => (runs ? count(runs) : "none") },
    { title: "In all", className: "number", cell: ({ runs, total_seconds }) => runs && duration(total_seconds) },
    { title: "Mean", className: "number", cell: ({ runs, total_seconds }) => runs && duration(total_seconds / runs) },
    { title: "Price", className: "number", cell: ({ split }) => duration(sum(split)) },
    { title: "Its range", className: "nowrap", cell: ({ seconds_range }) => seconds_range && range(seconds_range, duration) },
    { title: "Its parts", width: "28%", cell: ({ split }) => stack(partsOf(split)) },
  ];
  byId("programs").append(shortTable(columns, run.programs, FIRST_PROGRAMS), legend(PARTS));
  if (run.programs.length) showProgram(run.programs[0]);
}
