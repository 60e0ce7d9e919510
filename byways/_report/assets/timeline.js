// The whole run: its steps, its faults, each slice's work, and its goodput.
import { GREY, PALE, RED, SERIES } from "colours.js";
import { byId, count, duration, labelledStack, legend, sum } from "dom.js";
import { PROGRAM_KINDS, TRANSFER_KINDS, eventLane, meaningsIn, ofKinds, rowsWithin, scriptLanes, sliceGroups } from "events.js";
import { LaneChart } from "lanes.js";
import { run, steps } from "unpack.js";

const STEADY = { title: "steady step", colour: "#24476f" };
const UNSTEADY = { title: "other step", colour: "#9db9dc" };
const LOST = { title: "lost step", colour: "#f0a3a3" };
const BADPUT_COLOURS = [...SERIES, "#8e5fbf", "#a9793f", "#3f9b63", GREY, PALE];

const STATE_NOTES = {
  steady: "",
  marked: "as the script marked it",
  failed: "failed",
  "start-up": "not steady: start-up",
  outage: "not steady: during an outage",
  save: "not steady: it holds a save",
  "other programs": "not steady: other programs ran",
  "wind-down": "not steady: the loop is winding down",
  "one-off": "not steady: a one-off stall",
};

export const stepBounds = (i) => [steps.start_ns[i], steps.start_ns[i] + steps.length_ns[i]];

export function stepTitle(i) {
  const isUndone = steps.fate.at(i) === "lost" && steps.state.at(i) !== "failed";
  const note = [STATE_NOTES[steps.state.at(i)] ?? steps.state.at(i), isUndone && "later undone by a rollback"].filter(Boolean).join("; ");
  return `Step ${steps.number.at(i)}: ${duration(steps.length_ns[i] / 1e9)}${note && ` (${note})`}`;
}

function stepLane(open) {
  const colours = steps.state.choices.map((state) => (state === "steady" ? STEADY : UNSTEADY).colour);
  return {
    title: "Steps",
    count: steps.count,
    start: (i) => steps.start_ns[i],
    end: (i) => steps.start_ns[i] + steps.length_ns[i],
    colour: (i) => (steps.fate.at(i) === "lost" ? LOST.colour : colours[steps.state.index[i]]),
    label: (i) => steps.number.at(i),
    details: (i) => [stepTitle(i)],
    open,
  };
}

function faultLane() {
  const faults = run.faults.toSorted((a, b) => a.start_seconds - b.start_seconds);
  const endSeconds = (i) => (faults[i].ends ? faults[i].end_seconds : run.seconds);
  return {
    title: "Faults",
    count: faults.length,
    start: (i) => 1e9 * faults[i].start_seconds,
    end: (i) => 1e9 * endSeconds(i),
    colour: () => RED,
    label: (i) => `${faults[i].effect}: ${faults[i].fault}`,
    details: (i) => [
      `${faults[i].effect}: ${faults[i].fault}`,
      faults[i].slices.length && `on slice ${faults[i].slices.join(", ")}`,
      `from ${duration(faults[i].start_seconds)} to ${duration(endSeconds(i))}`,
    ],
  };
}

function sliceLanes(rows, openRun) {
  const lanes = (kinds, what, open) => sliceGroups(ofKinds(rows, kinds)).map((group) => (
    { ...eventLane(`${group.title} ${what}`, group.rows, open), firstSlice: group.slices[0] }));
  const all = [...lanes(PROGRAM_KINDS, "programs", openRun), ...lanes(TRANSFER_KINDS, "transfers")];
  return all.sort((a, b) => a.firstSlice - b.firstSlice);
}

function showGoodput() {
  const parts = Object.entries(run.goodput.seconds).map(([kind, amount], index) => ({
    title: kind.toLowerCase().replaceAll("_", " "),
    colour: kind === "GOODPUT" ? STEADY.colour : BADPUT_COLOURS[index % BADPUT_COLOURS.length],
    amount,
  }));
  byId("goodput").append(labelledStack("Goodput", parts.sort((a, b) => b.amount - a.amount), duration));
}

function showCount(inView) {
  const bars = sum(inView.filter(({ lane }) => lane.isOfEvents).map(({ bars }) => bars));
  byId("shown").textContent = `${count(bars)} events in view.`;
}

// Returns the chart. The two functions hear of a click on a step, and on a run of a program.
export function showTimeline(openStep, openRun) {
  const rows = rowsWithin([0, Infinity]);
  const lanes = [stepLane(openStep), faultLane(), ...scriptLanes(rows), ...sliceLanes(rows, openRun)];
  const chart = new LaneChart(byId("timeline"), showCount);
  chart.show(lanes, [0, 1e9 * run.seconds]);
  const stepMeanings = steps.fate.choices.includes("lost") ? [STEADY, UNSTEADY, LOST] : [STEADY, UNSTEADY];
  byId("timeline-legend").append(legend([...(steps.count ? stepMeanings : []), ...meaningsIn(lanes)]));
  if (run.goodput) showGoodput();
  return chart;
}
