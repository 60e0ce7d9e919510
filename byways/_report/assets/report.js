// Draws report.html's charts. The address's fragment, #START,END in seconds, holds the zoom.
"use strict";

const MOST_BARS = 600; // in one lane; a fuller view shows how busy the lane is instead
const BINS = 600;
const COLOURS = ["#3b6fb6", "#e8923a", "#4f9d69", "#8e6bb5", "#3aa6a6", "#b59a3a", "#7a8799", "#c779a8"];
const OPTIONS = { displayModeBar: false, responsive: true, doubleClick: "autosize" };
const data = JSON.parse(document.getElementById("data").textContent);

// Plotly reads tags in its labels.
const asText = (name) => String(name).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function layout(height, extra) {
  const margin = { l: 55, r: 10, t: 8, b: 40 };
  return { height, margin, colorway: COLOURS, xaxis: { title: { text: "seconds" } }, ...extra };
}

async function unpack({ title, count, packed }) {
  const bytes = Uint8Array.from(atob(packed), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const buffer = await new Response(stream).arrayBuffer();
  return {
    title,
    starts: new Float64Array(buffer, 0, count),
    lengths: new Float32Array(buffer, 8 * count, count),
    names: new Uint32Array(buffer, 12 * count, count),
  };
}

function visible(lane, from, to) {
  const found = [];
  for (let i = 0; i < lane.starts.length && lane.starts[i] <= to; i++) {
    if (lane.starts[i] + lane.lengths[i] >= from) found.push(i);
  }
  return found;
}

function eventBars(lane, row, found, seconds) {
  const colour = (i) => COLOURS[lane.names[i] % COLOURS.length];
  const outline = (i) => (lane.lengths[i] > seconds / 300 ? "white" : colour(i)); // so a brief one shows
  return {
    type: "bar", orientation: "h", width: 0.75, textposition: "none",
    y: found.map(() => row),
    base: found.map((i) => lane.starts[i]),
    x: found.map((i) => lane.lengths[i]),
    marker: { color: found.map(colour), line: { width: 0.7, color: found.map(outline) } },
    hovertext: found.map((i) => `${asText(data.names[lane.names[i]])}: ${(1e3 * lane.lengths[i]).toPrecision(4)} ms`),
    hoverinfo: "text",
  };
}

function busyBand(lane, row, found, from, to) {
  const width = (to - from) / BINS;
  const busy = new Array(BINS).fill(0);
  let covered = 0; // events may overlap
  for (const i of found) {
    const end = Math.min((lane.starts[i] + lane.lengths[i] - from) / width, BINS);
    for (let at = Math.max((lane.starts[i] - from) / width, covered); at < end; at = Math.floor(at) + 1) {
      busy[Math.floor(at)] += Math.min(end, Math.floor(at) + 1) - at;
    }
    covered = Math.max(covered, end);
  }
  return {
    type: "heatmap", z: [busy], x0: from + width / 2, dx: width, y: [row - 0.375, row + 0.375],
    zmin: 0, zmax: 1, colorscale: [[0, "#ffffff"], [1, COLOURS[0]]], showscale: false,
    hovertemplate: "busy %{z:.0%}<extra></extra>",
  };
}

function faultMarks(lanes) {
  const shapes = data.faults.map((fault) => {
    const rows = lanes.flatMap((lane, row) =>
      !fault.slices.length || fault.slices.some((s) => lane.title.startsWith(`slice ${s} `)) ? [row] : []);
    return {
      type: "rect", x0: fault.start_seconds, x1: fault.ends ? fault.end_seconds : data.seconds,
      y0: (rows[0] ?? 0) - 0.5, y1: (rows.at(-1) ?? lanes.length - 1) + 0.5,
      fillcolor: "rgba(214, 40, 40, 0.2)", line: { width: 1, color: "#d62828" },
    };
  });
  const markers = {
    type: "scatter", mode: "markers", x: shapes.map((s) => s.x0), y: shapes.map((s) => s.y0),
    marker: { symbol: "triangle-down", size: 11, color: "#d62828" }, hoverinfo: "text",
    hovertext: data.faults.map((fault) => asText(`${fault.effect}: ${fault.fault}`)),
  };
  return { shapes, markers };
}

async function drawTimeline(lanes) {
  const asked = location.hash.slice(1).split(",").map(Number);
  const [from, to] = asked[0] < asked[1] ? asked : [0, data.seconds];
  const found = lanes.map((lane) => visible(lane, from, to));
  const traces = lanes.map((lane, row) =>
    found[row].length > MOST_BARS ? busyBand(lane, row, found[row], from, to) : eventBars(lane, row, found[row], to - from));
  const { shapes, markers } = faultMarks(lanes);
  await Plotly.react("timeline", [...traces, markers], layout(60 + 26 * lanes.length, {
    shapes, showlegend: false, barmode: "overlay", hovermode: "closest",
    xaxis: { title: { text: "seconds" }, range: [from, to] },
    yaxis: {
      tickvals: lanes.map((_, row) => row), ticktext: lanes.map((lane) => lane.title), automargin: true,
      range: [lanes.length - 0.4, -0.8], fixedrange: true, showgrid: false, zeroline: false,
    },
  }), OPTIONS);
  const count = found.reduce((sum, own) => sum + own.length, 0).toLocaleString("en");
  const crowded = found.some((own) => own.length > MOST_BARS);
  document.getElementById("shown").textContent =
    `${count} events in view${crowded ? "; a crowded lane shows how busy it is" : ""}.`;
}

function drawSeries() {
  const line = (name, y, style) => ({ name, x: data.bins, y, mode: "lines", line: { width: 1.5, ...style } });
  const slices = data.hbm.map((gib, index) => line(`slice ${index}`, gib, { shape: "hv" }));
  if (data.hbm.some((gib) => gib.some((used) => used > data.hbmCapacity / 4))) {
    slices.push(line("capacity", data.bins.map(() => data.hbmCapacity), { dash: "dot", color: "#d62828" }));
  }
  const fromZero = () => layout(210, { yaxis: { rangemode: "tozero", exponentformat: "none", automargin: true } });
  Plotly.newPlot("hbm", slices, fromZero(), OPTIONS);
  Plotly.newPlot("links", Object.entries(data.links).map(([name, y]) => line(name, y)), fromZero(), OPTIONS);
  const charts = data.metrics.map(({ name }) => {
    const section = document.getElementById("metrics").appendChild(document.createElement("section"));
    section.appendChild(document.createElement("h2")).textContent = name;
    return section.appendChild(document.createElement("div"));
  });
  data.metrics.forEach(({ x, y }, index) => {
    const trace = { x, y, mode: x.length < 50 ? "lines+markers" : "lines" };
    Plotly.newPlot(charts[index], [trace], layout(200, { xaxis: { title: { text: "record" } } }), OPTIONS);
  });
}

async function main() {
  const lanes = await Promise.all(data.lanes.map(unpack));
  await drawTimeline(lanes);
  drawSeries();
  addEventListener("hashchange", () => drawTimeline(lanes));
  document.getElementById("timeline").on("plotly_relayout", (change) => {
    if ("xaxis.range[0]" in change) location.hash = `${change["xaxis.range[0]"]},${change["xaxis.range[1]"]}`;
    else if (change["xaxis.autorange"]) location.hash = "";
  });
}

main();
