// The line charts of the whole run: HBM, links and the script's metrics.
import { DCN, ICI, RED } from "colours.js";
import { byId, element } from "dom.js";
import { axis, plot } from "plot.js";
import { run } from "unpack.js";

const line = (name, y, style) => ({ name, x: run.bins, y, mode: "lines", line: { width: 1.5, ...style } });
const overTime = (unit, height) => ({ height, showlegend: true, xaxis: axis("seconds"), yaxis: axis(unit, { rangemode: "tozero" }) });

export function showSeries() {
  const capacity = run.device.hbm_bytes / 2 ** 30;
  const slices = run.hbm.map((gib, index) => line(`slice ${index}`, gib, { shape: "hv" }));
  if (run.hbm.some((gib) => gib.some((used) => used > capacity / 4))) {
    slices.push(line("capacity", run.bins.map(() => capacity), { dash: "dot", color: RED }));
  }
  plot("hbm-series", slices, overTime("GiB", 190));
  byId("links-section").hidden = ![...run.links.ICI, ...run.links.DCN].some((share) => share > 0);
  plot("links", [line("ICI", run.links.ICI, { color: ICI }), line("DCN", run.links.DCN, { color: DCN })], overTime("", 280));

  const charts = run.metrics.map(() => element("div", {}));
  byId("metrics").append(...run.metrics.map(({ name }, index) => element("section", {}, element("h3", {}, name), charts[index])));
  run.metrics.forEach(({ x, y }, index) =>
    plot(charts[index], [{ x, y, mode: x.length < 50 ? "lines+markers" : "lines" }], { height: 200, xaxis: axis("record") }));
}
