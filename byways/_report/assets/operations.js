// A program's operations as a tree that opens, the costliest first.
import { partsOf } from "colours.js";
import { byId, count, duration, element, fillSelect, percent, shortSource, sourceText, stack, sum, tableOf } from "dom.js";
import { run } from "unpack.js";

const MOST_AT_FIRST = 12; // rows of one group
const FURTHER_CHILDREN = 200; // with each click
const LISTED_SHARE = 0.005; // of the time; a row with less waits for a click, unless it is among the first few
const ALWAYS_LISTED = 3;
const OPENED_SHARE = 0.3; // a group with this much of the time starts open

// Each gives the groups that an operation lies in, from the outside in.
const GROUPINGS = {
  "name scope": (op) => op.path,
  "name scope, layers together": (op) => op.path.map((name) => name.replace(/(?<=(layer|block)s?_?)\d+$/i, "*")),
  category: (op) => [op.category],
  "forward, backward or recomputed": (op) => [op.phase, op.category],
  "source line": (op) => [shortSource(op.source) || "no source line"],
};

function totals(operations) {
  const total = (amount) => sum(operations.map((op) => amount(op) * op.count));
  const split = operations[0].split.map((_, part) => total((op) => op.split[part]));
  return {
    split,
    seconds: sum(split),
    hiddenSeconds: total((op) => (op.lane === "transfer" ? Math.max(op.seconds - sum(op.split), 0) : 0)),
    count: total(() => 1),
    flops: total((op) => op.flops),
    hbmBytes: total((op) => (op.lane === "core" ? op.hbm_bytes : 0)),
  };
}

// The nodes at one depth: a group for each name there, and a leaf for like operations that lie no deeper.
function nodesOf(operations, pathOf, depth) {
  const deeper = operations.filter((op) => pathOf(op).length > depth);
  const here = operations.filter((op) => pathOf(op).length === depth);
  const groups = [...Map.groupBy(deeper, (op) => pathOf(op)[depth])].map(([title, own]) => {
    const children = nodesOf(own, pathOf, depth + 1);
    if (children.length === 1 && children[0].children) {
      return { ...children[0], title: children[0].title === title ? title : `${title}/${children[0].title}` };
    }
    return { ...totals(own), title, children };
  });
  const alike = Map.groupBy(here, (op) => JSON.stringify([op.kind, op.phase, op.shapes, op.source, op.bound]));
  const leaves = [...alike.values()].map((own) => ({ ...totals(own), title: own[0].kind, operation: own[0] }));
  return [...groups, ...leaves].sort((a, b) => b.seconds - a.seconds || b.hiddenSeconds - a.hiddenSeconds);
}

function* linesOf(parent, depth, wholeSeconds) {
  const notable = parent.children.filter((node) => node.seconds >= LISTED_SHARE * wholeSeconds);
  parent.listed ??= Math.min(Math.max(notable.length, ALWAYS_LISTED), MOST_AT_FIRST);
  for (const node of parent.children.slice(0, parent.listed)) {
    node.isOpen ??= node.seconds >= OPENED_SHARE * wholeSeconds;
    yield { ...node, node, depth };
    if (node.children && node.isOpen) yield* linesOf(node, depth + 1, wholeSeconds);
  }
  const rest = parent.children.slice(parent.listed);
  if (rest.length) {
    const split = parent.split.map((_, part) => sum(rest.map((node) => node.split[part])));
    yield { title: `${count(rest.length)} more…`, restOf: parent, depth, split, seconds: sum(split) };
  }
}

function nameCell({ title, node, restOf, operation, depth }, redraw) {
  const style = { marginLeft: `${14 * depth}px` };
  if (operation) return element("div", { style }, operation.phase === "forward" ? title : `${title}, ${operation.phase}`);
  const onclick = () => {
    if (restOf) restOf.listed += FURTHER_CHILDREN;
    else node.isOpen = !node.isOpen;
    redraw();
  };
  return element("button", { style, onclick }, restOf ? title : `${node.isOpen ? "▾" : "▸"} ${title}`);
}

const shortShapes = (shapes) => shapes.replace(/\b(b?f)loat(?=\d)/g, "$1").replace(/\bint(?=\d)/g, "s").replace(/\buint(?=\d)/g, "u");

function columns(wholeSeconds, redraw) {
  const shareOfPeak = (amount, seconds, peak) => amount > 0 && seconds > 0 && percent(amount / seconds / peak);
  const bandwidth = run.device.hbm_bytes_per_second;
  // Bytes that move while a neighbour runs take none of an operation's own time.
  const hbmUsed = ({ hbmBytes, seconds }) => (hbmBytes > seconds * bandwidth ? "prefetched" : shareOfPeak(hbmBytes, seconds, bandwidth));
  return [
    { title: "Name", width: "36%", cell: (line) => nameCell(line, redraw) },
    { title: "Time", className: "number", cell: ({ seconds }) => duration(seconds) },
    { title: "Share", className: "number", cell: ({ seconds }) => percent(seconds / wholeSeconds) },
    { title: "", width: "8%", cell: ({ split }) => stack(partsOf(split), wholeSeconds) },
    { title: "Hidden", className: "number", cell: ({ hiddenSeconds }) => hiddenSeconds > 1e-9 && duration(hiddenSeconds) },
    { title: "Count", className: "number", cell: (line) => line.count && count(line.count) },
    { title: "FLOPs used", className: "number", cell: ({ flops, seconds }) => shareOfPeak(flops, seconds, run.device.bf16_flops_per_second) },
    { title: "HBM used", className: "number", cell: hbmUsed },
    {
      title: "Shapes on a device, and source",
      width: "30%",
      cell: ({ operation }) => operation && [element("span", { className: "shapes" }, shortShapes(operation.shapes)), element("small", {}, sourceText(operation.source))],
    },
  ];
}

function showTree(operations) {
  const wanted = byId("filter").value.trim().toLowerCase();
  const text = (op) => [op.path.join("/"), op.kind, op.category, op.phase, op.shapes, shortShapes(op.shapes), op.source].join(" ");
  const matching = operations.filter((op) => text(op).toLowerCase().includes(wanted));
  if (!matching.length) return byId("operations").replaceChildren(element("p", {}, "No operation matches."));
  const root = { ...totals(matching), children: nodesOf(matching, GROUPINGS[byId("grouping").value], 0) };
  const wholeSeconds = totals(operations).seconds;
  const draw = () => byId("operations").replaceChildren(tableOf(columns(wholeSeconds, draw), [...linesOf(root, 0, root.seconds)]));
  draw();
}

export function showOperations(operations) {
  byId("grouping").onchange = byId("filter").oninput = () => showTree(operations);
  showTree(operations);
}

fillSelect(byId("grouping"), Object.keys(GROUPINGS), () => {});
