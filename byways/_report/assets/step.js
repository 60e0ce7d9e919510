// One step, or one run of a program, opened: where its time goes, its operations, and their overlap.
import { BOUNDS, PALE, RED, partsOf } from "colours.js";
import { byId, count, duration, fillSelect, labelledStack, legend, percent, sum } from "dom.js";
import { PROGRAM_KINDS, TRANSFER_KINDS, devicesOf, endOf, eventLane, ofKinds, programOf, rowsWithin, scriptLanes, sliceGroups, startOf } from "events.js";
import { LaneChart } from "lanes.js";
import { operationLanes, splitOf } from "operation_bars.js";
import { showProgram } from "programs.js";
import { events, run } from "unpack.js";

const MOST_SPLITS = 8;
const chart = new LaneChart(byId("step-lanes"));

// The time of the mean device in a group of slices.
function partsWithin(group, [from, to]) {
  const split = [0, 0, 0, 0, 0];
  let abortedSeconds = 0;
  for (const row of group.rows) {
    const insideNs = Math.min(endOf(row), to) - Math.max(startOf(row), from);
    const deviceNs = (insideNs * devicesOf(row, group.slices[0])) / run.device.per_slice;
    if (events.kind.at(row) === "aborted") abortedSeconds += deviceNs / 1e9;
    else if (deviceNs) splitOf(row).forEach((seconds, part) => (split[part] += (seconds * deviceNs) / events.length_ns[row]));
  }
  const idleSeconds = (to - from) / 1e9 - sum(split) - abortedSeconds;
  return [
    ...partsOf(split),
    { title: "Aborted", colour: RED, amount: abortedSeconds },
    { title: "Idle", colour: PALE, amount: idleSeconds > 1e-9 ? idleSeconds : 0 },
  ];
}

function overlapText({ overlaps, closedRuns }) {
  const sentences = overlaps.map(({ title, seconds, exposedSeconds }) =>
    `Transfers that ${title} limits take ${duration(seconds)} as priced, and other work hides ${percent(Math.max(1 - exposedSeconds / seconds, 0))} of that.`);
  if (closedRuns) sentences.push(`Runs drawn without their operations: ${count(closedRuns)}.`);
  return sentences.join(" ");
}

function showLanes(group, rows, bounds) {
  const operations = operationLanes(group.rows);
  const transfers = ofKinds(rows, TRANSFER_KINDS).filter((row) => devicesOf(row, group.slices[0]));
  const openProgram = (row) => programOf(row) && showProgram(programOf(row));
  chart.show([...scriptLanes(rows), eventLane("Transfers", transfers), eventLane("Programs", group.rows, openProgram), ...operations.lanes], bounds);
  byId("step-overlap").textContent = overlapText(operations);
}

const busyNs = (group) => sum(group.rows.map((row) => events.length_ns[row]));

// Opens a stretch of the run, on the slices that `chosenRow` ran on or else the busiest.
export function showStretch(title, bounds, chosenRow) {
  const rows = rowsWithin(bounds);
  const groups = sliceGroups(ofKinds(rows, PROGRAM_KINDS));
  if (!groups.length) groups.push({ slices: [0], title: "All slices", rows: [] });
  const busiest = groups.toSorted((a, b) => busyNs(b) - busyNs(a));
  const chosen = busiest.find((group) => group.rows.includes(chosenRow)) ?? busiest[0];

  byId("step").hidden = false;
  byId("step-title").textContent = title;
  const listed = groups.filter((group) => busiest.indexOf(group) < MOST_SPLITS);
  byId("step-splits").replaceChildren(...listed.map((group) => labelledStack(group.title, partsWithin(group, bounds), duration)));
  const select = byId("step-slices");
  fillSelect(select, groups.map((group) => `Operations on ${group.title.toLowerCase()}`), (index) => showLanes(groups[index], rows, bounds));
  select.selectedIndex = groups.indexOf(chosen);
  select.hidden = groups.length === 1;
  showLanes(chosen, rows, bounds);
}

byId("step-legend").append(legend([
  ...["mxu", "memory", "vector"].map((bound) => ({ ...BOUNDS[bound], title: `bound by ${BOUNDS[bound].title}` })),
  ...["ici", "dcn", "host"].map((bound) => ({ ...BOUNDS[bound], title: `${BOUNDS[bound].title}, or the core waits for it` })),
]));
