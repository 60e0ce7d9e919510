// What fills a device's HBM at a peak: the curve through the program, and the buffers that are live.
import { RED } from "colours.js";
import { byId, count, element, fillSelect, labelledStack, percent, range, shortSource, shortTable, size, sourceText, sum, swatch } from "dom.js";
import { asText, axis, plot } from "plot.js";
import { run } from "unpack.js";

const GIB = 2 ** 30;
const FIRST_BUFFERS = 12;
const ROLES = {
  outside: { title: "Other arrays", colour: "#8a96a6" },
  argument: { title: "Arguments", colour: "#2a8c99" },
  result: { title: "Results", colour: "#c9a227" },
  temporary: { title: "Temporaries", colour: "#d17aa6" },
};

function bytesOf(view, role) {
  const listed = sum(view.buffers.filter((buffer) => buffer.role === role).map((buffer) => buffer.size_bytes));
  return role === "temporary" ? listed - view.vmem_bytes : listed;
}

function titleOf(view) {
  if (view.device === null) return `${view.name} by itself: ${size(view.needed_bytes)}`;
  return `${view.overflows ? "Overflow" : "The run's peak"}, in ${view.name}: ${size(view.needed_bytes)}`;
}

function verdict({ device, overflows, needed_bytes, needed_bytes_range }) {
  const capacity = run.device.hbm_bytes;
  let outcome = `It fits, with ${size(capacity - needed_bytes)} to spare.`;
  if (overflows) outcome = `That is about ${size(needed_bytes - capacity)} too much.`;
  else if (needed_bytes_range[1] > capacity) outcome = "That is too close to call.";
  return `It needs ${range(needed_bytes_range, size)} on ${device === null ? "each device" : `device ${device}`}, which has ${size(capacity)}. ${outcome}`;
}

function showCurve(view) {
  const { curve } = view;
  byId("hbm-curve").hidden = !curve.length;
  if (!curve.length) return;
  const [unit, unitBytes] = view.needed_bytes >= GIB ? ["GiB", GIB] : ["MiB", 2 ** 20];
  const heldBytes = view.needed_bytes - bytesOf(view, "temporary");
  const points = [...curve, { ...curve.at(-1), kernel: curve.at(-1).kernel + 1 }]; // so that the last has a width
  const x = points.map((point) => point.kernel);
  const describe = (point) => [size(heldBytes + point.temporary_bytes), point.name, shortSource(point.source)].map(asText).join("<br>");
  const traces = Object.entries(ROLES).map(([role, { colour }]) => {
    const band = { x, stackgroup: "held", mode: "lines", line: { width: 0, shape: "hv" }, fillcolor: colour, hoverinfo: "skip" };
    if (role !== "temporary") return { ...band, y: x.map(() => bytesOf(view, role) / unitBytes) };
    return { ...band, y: points.map((point) => point.temporary_bytes / unitBytes), hoverinfo: "text", hovertext: points.map(describe) };
  });
  const peak = curve.reduce((most, point) => (point.temporary_bytes > most.temporary_bytes ? point : most));
  const peakX = peak.kernel + 0.5;
  const side = peakX > x.at(-1) / 2 ? { xanchor: "right", ax: -16 } : { xanchor: "left", ax: 16 };
  const text = asText(`peak, at ${peak.name.split("/").slice(-3).join("/")} ${shortSource(peak.source)}`);
  const annotations = [{ x: peakX, y: view.needed_bytes / unitBytes, text, ay: -16, bgcolor: "white", ...side }];
  const shapes = [];
  const capacity = run.device.hbm_bytes / unitBytes;
  const showsCapacity = view.needed_bytes > run.device.hbm_bytes / 3;
  if (showsCapacity) {
    const label = { text: "capacity", textposition: side.ax < 0 ? "start" : "end", font: { color: RED } };
    shapes.push({ type: "line", xref: "paper", x0: 0, x1: 1, y0: capacity, y1: capacity, line: { color: RED, dash: "dot", width: 1.5 }, label });
  }
  const top = 1.15 * Math.max(view.needed_bytes / unitBytes, showsCapacity ? capacity : 0);
  plot("hbm-curve", traces, {
    height: 270, showlegend: false, hovermode: "x", shapes, annotations,
    xaxis: axis("kernels, in the order in which they run (a loop's body appears once)", { range: [0, x.at(-1)] }),
    yaxis: axis(unit, { range: [0, top] }),
  });
}

function showBuffers(view) {
  const columns = [
    { title: "Size", className: "number", cell: (buffer) => size(buffer.size_bytes) },
    { title: "Share", className: "number", cell: (buffer) => percent(buffer.size_bytes / view.needed_bytes) },
    { title: "Among", className: "nowrap", cell: ({ role }) => [swatch(ROLES[role].colour), ROLES[role].title] },
    { title: "Count", className: "number", cell: (buffer) => count(buffer.count) },
    { title: "Shape", className: "shapes nowrap", cell: ({ label }) => label || "smaller buffers" },
    { title: "Name", cell: ({ name }) => name },
    { title: "Source", cell: ({ source }) => sourceText(source) },
  ];
  const inVmem = view.vmem_bytes && element("p", { className: "note" }, `${size(view.vmem_bytes)} of these temporaries lie in VMEM, and take no HBM.`);
  byId("buffers").replaceChildren(element("div", {}, shortTable(columns, view.buffers, FIRST_BUFFERS), inVmem));
}

function showView(view) {
  byId("hbm-verdict").textContent = verdict(view);
  const parts = Object.entries(ROLES).map(([role, look]) => ({ ...look, amount: bytesOf(view, role) }));
  byId("hbm-roles").replaceChildren(labelledStack("At the peak", parts, size));
  showCurve(view);
  showBuffers(view);
}

export function showHbm() {
  const views = run.hbm_views;
  if (!views.length) return;
  byId("hbm-peak").hidden = false;
  fillSelect(byId("hbm-view"), views.map(titleOf), (index) => showView(views[index]));
  showView(views[0]);
}
