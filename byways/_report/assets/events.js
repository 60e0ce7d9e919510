// Sorts the run's events into lanes, by slice and by kind. An event is known by its row.
import { DCN, GREY, HOST, ICI, PALE, RED, SERIES } from "colours.js";
import { duration, size } from "dom.js";
import { events, run } from "unpack.js";

export const PROGRAM_KINDS = ["compute", "aborted"];
export const TRANSFER_KINDS = ["transfer", "upload"];
const SLEEP = "#b9c4d4";
const SPAN = "#5f6f85";

// For each place, a map from its slices to how many of their devices it takes.
const places = events.place.choices.map((text) => {
  const [slices, devices] = text.split("/").map((list) => (list ? list.split(",").map(Number) : []));
  return new Map(slices.map((slice, i) => [slice, devices[i]]));
});
export const devicesOf = (row, slice) => places[events.place.index[row]].get(slice) ?? 0;

export const startOf = (row) => events.start_ns[row];
export const endOf = (row) => events.start_ns[row] + events.length_ns[row];

const programs = new Map(run.programs.map((program) => [program.id || program.name, program]));
export const programOf = (row) => programs.get(events.program.at(row) || events.name.at(row));

const notable = run.programs.filter((program) => program.total_seconds > run.programs[0].total_seconds / 500);
const colouredNames = [...new Set(notable.map((program) => program.name))].slice(0, SERIES.length);
const nameColours = events.name.choices.map((name) => SERIES[colouredNames.indexOf(name)] ?? GREY);

function colourOf(row) {
  switch (events.kind.at(row)) {
    case "compute": return nameColours[events.name.index[row]];
    case "aborted": case "restart": return RED;
    case "transfer": return events.dcn_ns[row] ? DCN : events.ici_ns[row] ? ICI : HOST;
    case "upload": case "store": case "callback": return HOST;
    case "span": return SPAN;
    case "sleep": return SLEEP;
    default: return PALE;
  }
}

const MEANINGS = [
  ...colouredNames.map((title, index) => ({ title, colour: SERIES[index] })),
  { title: "other programs", colour: GREY },
  { title: "ICI transfer", colour: ICI },
  { title: "DCN transfer", colour: DCN },
  { title: "to or from a host", colour: HOST },
  { title: "span", colour: SPAN },
  { title: "script waits for devices", colour: PALE },
  { title: "script sleeps", colour: SLEEP },
  { title: "fault, or lost to one", colour: RED },
];

// What the colours in these lanes mean.
export function meaningsIn(lanes) {
  const used = new Set();
  for (const lane of lanes) for (let i = 0; i < lane.count; i++) used.add(lane.colour(i));
  return MEANINGS.filter(({ colour }) => used.has(colour));
}

export function rowsWithin([from, to]) {
  const rows = [];
  for (let row = 0; row < events.count && startOf(row) < to; row++) {
    if (endOf(row) > from || startOf(row) >= from) rows.push(row);
  }
  return rows;
}

export function ofKinds(rows, kinds) {
  const isWanted = events.kind.choices.map((kind) => kinds.includes(kind));
  return rows.filter((row) => isWanted[events.kind.index[row]]);
}

function slicesTitle(slices) {
  const firsts = slices.filter((slice) => !slices.includes(slice - 1));
  const lasts = slices.filter((slice) => !slices.includes(slice + 1));
  const runs = firsts.map((first, i) => (first === lasts[i] ? first : `${first}-${lasts[i]}`));
  return `${slices.length > 1 ? "Slices" : "Slice"} ${runs.join(", ")}`;
}

// Slices that take part in the same events are one group, with those events' `rows`.
export function sliceGroups(rows) {
  const used = [...new Set(rows.map((row) => events.place.index[row]))];
  const bySignature = Map.groupBy(run.hbm.keys(), (slice) => used.map((place) => places[place].get(slice) ?? 0).join());
  const groups = [...bySignature.values()].map((slices) => (
    { slices, title: slicesTitle(slices), rows: rows.filter((row) => devicesOf(row, slices[0])) }));
  return groups.filter((group) => group.rows.length);
}

function details(row) {
  const seconds = (ns) => duration(ns / 1e9);
  const isProgram = PROGRAM_KINDS.includes(events.kind.at(row));
  return [
    events.kind.at(row) === "aborted" ? `${events.name.at(row)}, aborted` : events.name.at(row),
    `${seconds(events.length_ns[row])}, from ${seconds(startOf(row))}`,
    isProgram && events.ici_ns[row] && `waits ${seconds(events.ici_ns[row])} for ICI`,
    isProgram && events.dcn_ns[row] && `waits ${seconds(events.dcn_ns[row])} for DCN`,
    events.size_bytes[row] && size(events.size_bytes[row]),
  ];
}

export function eventLane(title, rows, open) {
  return {
    title,
    isOfEvents: true,
    mostRows: rows.length && TRANSFER_KINDS.includes(events.kind.at(rows[0])) ? 2 : undefined,
    count: rows.length,
    start: (i) => startOf(rows[i]),
    end: (i) => endOf(rows[i]),
    colour: (i) => colourOf(rows[i]),
    label: (i) => events.name.at(rows[i]),
    details: (i) => details(rows[i]),
    open: open && ((i) => open(rows[i])),
  };
}

export function scriptLanes(rows) {
  const others = events.kind.choices.filter((kind) => !["span", ...PROGRAM_KINDS, ...TRANSFER_KINDS].includes(kind));
  return [eventLane("Script spans", ofKinds(rows, ["span"])), eventLane("Script waits", ofKinds(rows, others))];
}
