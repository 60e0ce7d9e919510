// A program's matmuls on a roofline.
import { BOUNDS, GREY } from "colours.js";
import { byId, count, duration, shortSource, sum } from "dom.js";
import { asText, axis, plot } from "plot.js";
import { run } from "unpack.js";

const MOST_MARKS = 500;

const intensity = (op) => op.flops / op.hbm_bytes;
const totalSeconds = (op) => op.seconds * op.count;

function marks(bound, operations, wholeSeconds) {
  const lines = (op) => [[...op.path, op.kind].join("/"), op.shapes, `${count(op.count)} x ${duration(op.seconds)}`, shortSource(op.source)];
  return {
    name: `bound by ${BOUNDS[bound].title}`,
    mode: "markers",
    x: operations.map(intensity),
    y: operations.map((op) => op.flops / op.seconds / 1e12),
    marker: { color: BOUNDS[bound].colour, opacity: 0.7, size: operations.map((op) => 6 + 30 * Math.sqrt(totalSeconds(op) / wholeSeconds)) },
    hovertext: operations.map((op) => lines(op).map(asText).join("<br>")),
    hovertemplate: "%{hovertext}<br>%{y:.1f} TFLOP/s at %{x:.1f} FLOP/byte<extra></extra>",
  };
}

function roof(name, flopsPerSecond, intensities, dash) {
  const bandwidth = run.device.hbm_bytes_per_second;
  const ridge = flopsPerSecond / bandwidth;
  const x = [Math.min(ridge / 10, ...intensities) / 2, ridge, Math.max(ridge * 4, ...intensities) * 2];
  const y = x.map((each) => Math.min(each * bandwidth, flopsPerSecond) / 1e12);
  return { name, x, y, mode: "lines", line: { color: GREY, dash }, hoverinfo: "y" };
}

export function showRoofline(operations) {
  const matmuls = operations.filter((op) => op.flops && op.hbm_bytes && op.seconds);
  const shown = matmuls.sort((a, b) => totalSeconds(b) - totalSeconds(a)).slice(0, MOST_MARKS);
  byId("roofline-section").hidden = !shown.length;
  if (!shown.length) return;
  const { bf16_flops_per_second: bf16, int8_flops_per_second: int8 } = run.device;
  const roofs = [roof("bf16 roof", bf16, shown.map(intensity), "solid")];
  if (int8 > bf16 && shown.some((op) => /int8|float8/.test(op.shapes))) roofs.push(roof("int8 roof", int8, shown.map(intensity), "dot"));
  const wholeSeconds = sum(shown.map(totalSeconds));
  const traces = [...Map.groupBy(shown, (op) => op.bound)].map(([bound, own]) => marks(bound, own, wholeSeconds));
  plot("roofline", [...roofs, ...traces], {
    height: 280,
    xaxis: axis("FLOPs for each byte of HBM traffic", { type: "log", dtick: 1 }),
    yaxis: axis("TFLOP/s", { type: "log", dtick: 1 }),
  });
}
