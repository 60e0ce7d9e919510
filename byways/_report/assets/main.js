// Draws the page, and joins the timeline to the view that opens its steps.
import { byId, duration } from "dom.js";
import { endOf, programOf, startOf } from "events.js";
import { showHbm } from "hbm.js";
import { showProgram, showPrograms } from "programs.js";
import { showSeries } from "series.js";
import { showStretch } from "step.js";
import { showTimeline, stepBounds, stepTitle } from "timeline.js";
import { events, steps } from "unpack.js";

function open(title, bounds, row) {
  showStretch(title, bounds, row);
  timeline.marked = bounds;
  timeline.draw();
}

function offerSteps(previous, next) {
  for (const [button, index] of [[byId("previous-step"), previous], [byId("next-step"), next]]) {
    button.disabled = !(index >= 0 && index < steps.count);
    button.onclick = () => openStep(index);
  }
}

function openStep(index) {
  open(stepTitle(index), stepBounds(index));
  offerSteps(index - 1, index + 1);
}

function openRun(row) {
  open(`One run of ${events.name.at(row)}: ${duration(events.length_ns[row] / 1e9)}`, [startOf(row), endOf(row)], row);
  const step = steps.start_ns.findLastIndex((startNs) => startNs <= startOf(row));
  offerSteps(step, step + 1);
  if (programOf(row)) showProgram(programOf(row));
}

// The steady step of median length, or with none of those the median of all.
function typicalStep() {
  const all = [...steps.start_ns.keys()];
  const steady = all.filter((index) => steps.state.at(index) === "steady");
  const byLength = (steady.length ? steady : all).sort((a, b) => steps.length_ns[a] - steps.length_ns[b]);
  return byLength[byLength.length >> 1];
}

// The page must not move under the pointer, or a double click would miss. So it scrolls only to what is out of sight.
const revealing = (opener) => (index) => {
  opener(index);
  if (byId("step-title").getBoundingClientRect().top > innerHeight - 60) byId("step-splits").scrollIntoView({ block: "nearest", behavior: "smooth" });
};

const timeline = showTimeline(revealing(openStep), revealing(openRun));
showPrograms();
if (steps.count) openStep(typicalStep());
showHbm();
showSeries();
document.body.dataset.drawn = "true";
