// Lays programs' operations out in time, stretched to the runs that really took place.
import { BOUNDS, PALE } from "colours.js";
import { count, duration, shortSource, size, sum } from "dom.js";
import { endOf, programOf, startOf } from "events.js";
import { events } from "unpack.js";

const MOST_BARS = 300_000;

// The seconds that a run spent in each of the five parts. Its waits are its own, and the rest is shared as its price is.
export function splitOf(row) {
  const [mxu, memory, , , host] = programOf(row)?.split ?? [0, 0, 0, 0, 1];
  const ownSeconds = (events.length_ns[row] - events.ici_ns[row] - events.dcn_ns[row]) / 1e9;
  const pace = ownSeconds / (mxu + memory + host);
  return [mxu * pace, memory * pace, events.ici_ns[row] / 1e9, events.dcn_ns[row] / 1e9, host * pace];
}

function pricedBars(program) {
  program.pricedBars ??= program.bars.map((values) => {
    const bar = Object.fromEntries(program.bar_columns.map((name, column) => [name, values[column]]));
    return { ...bar, operation: program.drawn[bar.operation] };
  });
  return program.pricedBars;
}

const takesCore = (bar) => bar.is_wait || (bar.operation.lane === "core" && !bar.operation.is_loop);

// Returns a function from a time in the price to a time in the run, in which each part has its own pace.
function stretching(row, bars) {
  const priced = programOf(row).split;
  const paces = splitOf(row).map((seconds, part) => (priced[part] ? seconds / priced[part] : 0));
  const before = [0];
  const after = [startOf(row)];
  for (const bar of bars.filter(takesCore)) {
    before.push(bar.end_ns);
    after.push(after.at(-1) + 1e9 * bar.runs * sum(bar.operation.split.map((seconds, part) => seconds * paces[part])));
  }
  return (ns) => {
    let low = 0;
    let high = before.length - 1;
    while (high - low > 1) {
      const middle = (low + high) >> 1;
      if (before[middle] < ns) low = middle;
      else high = middle;
    }
    const share = Math.min((ns - before[low]) / (before[high] - before[low]) || 0, 1);
    return after[low] + share * (after[high] - after[low]);
  };
}

function barsOfRun(row) {
  const priced = pricedBars(programOf(row));
  const stretched = stretching(row, priced);
  const bars = priced.map((bar) => ({ ...bar, start_ns: stretched(bar.start_ns), end_ns: stretched(bar.end_ns) }));
  const [, , , pricedDcnSeconds] = programOf(row).split;
  if (events.dcn_ns[row] && !pricedDcnSeconds) {
    const operation = { name: "DCN, slower than priced", kind: "DCN", lane: "transfer", bound: "dcn", path: [], source: "" };
    bars.push({ operation, is_wait: true, runs: 1, start_ns: endOf(row) - events.dcn_ns[row], end_ns: endOf(row) });
  }
  return bars;
}

function label({ operation, is_wait, runs }) {
  const name = operation.is_loop ? operation.kind : [...operation.path.slice(-1), operation.kind].join("/");
  return `${is_wait ? "waits for " : ""}${name}${runs === 1 ? "" : ` x${count(runs)}`}`;
}

function details(bar) {
  const { operation, runs } = bar;
  const isTransfer = operation.lane === "transfer";
  return [
    `${bar.is_wait ? "The core waits for " : ""}${operation.name}${runs === 1 ? "" : `, ${count(runs)} runs drawn as one`}`,
    duration((bar.end_ns - bar.start_ns) / 1e9) + (operation.is_loop ? "" : `, ${isTransfer ? "over" : "bound by"} ${BOUNDS[operation.bound].title}`),
    operation.path.join("/") + (operation.path.length ? ` (${operation.phase})` : ""),
    !operation.is_loop && operation.shapes,
    !operation.is_loop && operation.flops && `${count((operation.flops * runs) / 1e9)} GFLOP`,
    !operation.is_loop && operation.hbm_bytes && `${size(operation.hbm_bytes * runs)} of HBM traffic`,
    shortSource(operation.source),
  ];
}

function lane(title, bars) {
  bars.sort((a, b) => a.start_ns - b.start_ns || b.end_ns - a.end_ns);
  return {
    title,
    count: bars.length,
    start: (i) => bars[i].start_ns,
    end: (i) => bars[i].end_ns,
    colour: (i) => (bars[i].operation.is_loop ? PALE : BOUNDS[bars[i].operation.bound].colour),
    label: (i) => label(bars[i]),
    details: (i) => details(bars[i]),
  };
}

// The lanes for these runs, how many of the runs they leave out, and the transfers' time by link.
export function operationLanes(rows) {
  const completed = rows.filter((row) => events.kind.at(row) === "compute");
  const longestFirst = completed.filter((row) => programOf(row)?.bars).sort((a, b) => events.length_ns[b] - events.length_ns[a]);
  let room = MOST_BARS;
  const opened = longestFirst.filter((row) => (room -= programOf(row).bars.length) >= 0);
  const bars = opened.flatMap(barsOfRun);
  const transfers = (bound) => bars.filter((bar) => bar.operation.lane === "transfer" && !bar.is_wait && bar.operation.bound === bound);
  const overlaps = ["ici", "dcn", "host"].map((bound) => ({
    title: BOUNDS[bound].title,
    seconds: sum(transfers(bound).map((bar) => bar.operation.seconds * bar.runs)),
    exposedSeconds: sum(transfers(bound).map((bar) => sum(bar.operation.split) * bar.runs)),
  }));
  return {
    lanes: [
      lane("Loops and branches", bars.filter((bar) => bar.operation.is_loop)),
      lane("Core", bars.filter(takesCore)),
      lane("ICI collectives", transfers("ici")),
      lane("DCN collectives", transfers("dcn")),
      lane("Host offloads", transfers("host")),
    ],
    closedRuns: completed.length - opened.length,
    overlaps: overlaps.filter(({ seconds }) => seconds),
  };
}
