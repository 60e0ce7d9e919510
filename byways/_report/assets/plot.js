// Plotly, with the page's look.
import { SERIES } from "colours.js";

// Plotly reads tags in its labels.
export const asText = (name) => String(name).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export const axis = (title, more) => ({ title: { text: title, standoff: 6 }, automargin: true, exponentformat: "none", ...more });

export function plot(container, traces, layout) {
  const look = { margin: { l: 55, r: 10, t: 8, b: 40 }, colorway: SERIES, font: { family: "system-ui, sans-serif" } };
  Plotly.react(container, traces, { ...look, ...layout }, { displayModeBar: false, responsive: true, doubleClick: "autosize" });
}
