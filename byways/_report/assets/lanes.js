// Draws lanes of bars on a canvas, with zoom, tooltips and clicks. Plotly cannot draw a million bars.
//
// A lane has a `title`, a `count`, and functions of a bar's index: `start` and `end` in nanoseconds,
// `colour`, `label`, `details` (lines of text) and maybe `open`. Its bars are in order of start.
// Those that overlap spread over rows, up to its `mostRows`.
import { isDark } from "colours.js";
import { byId, element } from "dom.js";

const TITLE_WIDTH = 140;
const ROW_HEIGHT = 19;
const LANE_GAP = 5;
const AXIS_HEIGHT = 20;
const MOST_ROWS = 4; // of any lane; further overlaps share the last
const REACH = 3; // pixels, within which the pointer finds a thin bar

// Gives each bar the first row that is free.
function packed(lane) {
  const rows = new Uint8Array(lane.count);
  const freeAt = [];
  for (let i = 0; i < lane.count; i++) {
    let row = 0;
    const lastRow = lane.end(i) - lane.start(i) < 2 ? 0 : (lane.mostRows ?? MOST_ROWS) - 1;
    while (row < lastRow && freeAt[row] > lane.start(i) + 1) row++;
    freeAt[row] = Math.max(freeAt[row] ?? 0, lane.end(i));
    rows[i] = row;
  }
  return { ...lane, rows, height: freeAt.length * ROW_HEIGHT };
}

// Gathers a row's bars that are thinner than a pixel. A pixel takes the colour that covers most of it.
class ThinBars {
  constructor(context, top) {
    Object.assign(this, { context, top, pixel: -1, cover: 0, lead: 0, colour: "" });
  }

  add(left, width, colour) {
    if (Math.floor(left) !== this.pixel) {
      this.paint();
      Object.assign(this, { pixel: Math.floor(left), cover: 0, lead: 0, colour });
    }
    this.cover += width;
    this.lead += colour === this.colour ? width : -width;
    if (this.lead < 0) Object.assign(this, { colour, lead: -this.lead });
  }

  paint() {
    if (this.pixel < 0) return;
    this.context.globalAlpha = Math.min(0.35 + 0.65 * this.cover, 1);
    this.context.fillStyle = this.colour;
    this.context.fillRect(this.pixel, this.top, 1, ROW_HEIGHT - 1);
    this.context.globalAlpha = 1;
  }
}

export class LaneChart {
  // `onView` hears how many bars of each lane are in view. `marked`, if set, is a stretch to frame.
  constructor(container, onView = () => {}) {
    this.canvas = container.appendChild(element("canvas", {}));
    this.context = this.canvas.getContext("2d");
    this.onView = onView;
    this.lanes = [];
    this.canvas.onpointerdown = (event) => this.#press(event);
    this.canvas.onpointermove = (event) => this.#move(event);
    this.canvas.onpointerup = (event) => this.#release(event);
    this.canvas.onpointerleave = () => (byId("tooltip").hidden = true);
    this.canvas.ondblclick = () => this.zoom(this.whole);
    addEventListener("resize", () => this.lanes.length && this.draw());
  }

  // The axis counts from the start of `whole`.
  show(lanes, whole) {
    this.lanes = lanes.filter((lane) => lane.count).map(packed);
    this.height = AXIS_HEIGHT;
    for (const lane of this.lanes) {
      lane.top = this.height;
      this.height += lane.height + LANE_GAP;
    }
    this.whole = whole;
    this.zoom(whole);
  }

  zoom([from, to]) {
    this.from = from;
    this.to = Math.max(to, from + 1);
    this.draw();
  }

  draw() {
    const { canvas, context } = this;
    this.width = canvas.clientWidth;
    this.pixelsPerNs = (this.width - TITLE_WIDTH) / (this.to - this.from);
    canvas.style.height = `${this.height}px`;
    canvas.width = this.width * devicePixelRatio;
    canvas.height = this.height * devicePixelRatio;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = "12px system-ui, sans-serif";
    context.textBaseline = "middle";
    this.#drawAxis();
    const inView = this.lanes.map((lane) => ({ lane, bars: this.#drawLane(lane) }));
    if (this.marked && this.marked[1] >= this.from && this.marked[0] <= this.to) {
      const [left, right] = this.marked.map((ns) => this.#x(ns));
      context.strokeStyle = "#1c2430";
      context.strokeRect(left, AXIS_HEIGHT - 2, right - left, this.height - AXIS_HEIGHT);
    }
    this.picture = context.getImageData(0, 0, canvas.width || 1, canvas.height);
    this.onView(inView);
  }

  #x(ns) {
    return TITLE_WIDTH + (Math.min(Math.max(ns, this.from), this.to) - this.from) * this.pixelsPerNs;
  }

  #ns(x) {
    return this.from + (Math.min(Math.max(x, TITLE_WIDTH), this.width) - TITLE_WIDTH) / this.pixelsPerNs;
  }

  #drawAxis() {
    const { context } = this;
    const origin = this.whole[0];
    const rough = 110 / this.pixelsPerNs;
    const power = 10 ** Math.floor(Math.log10(rough));
    const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
    const [unit, unitNs] = [["s", 1e9], ["ms", 1e6], ["us", 1e3]].find(([, ns]) => this.to - origin >= 2 * ns) ?? ["ns", 1];
    for (let tick = Math.ceil((this.from - origin) / gap); origin + tick * gap < this.to; tick++) {
      const x = this.#x(origin + tick * gap);
      context.fillStyle = "#e2e7ee";
      context.fillRect(Math.round(x), 4, 1, this.height);
      context.fillStyle = "#5b6675";
      this.#text(`${((tick * gap) / unitNs).toLocaleString("en", { maximumFractionDigits: 9 })} ${unit}`, x + 4, 9, this.width - x - 4);
    }
  }

  #drawLane(lane) {
    const { context } = this;
    context.fillStyle = "#1c2430";
    this.#text(lane.title, 0, lane.top + ROW_HEIGHT / 2, TITLE_WIDTH - 6);
    const thin = Array.from({ length: MOST_ROWS }, (_, row) => new ThinBars(context, lane.top + row * ROW_HEIGHT));
    let bars = 0;
    for (let i = 0; i < lane.count && lane.start(i) <= this.to; i++) {
      if (lane.end(i) < this.from) continue;
      bars++;
      const left = this.#x(lane.start(i));
      const width = this.#x(lane.end(i)) - left;
      if (width < 1) thin[lane.rows[i]].add(left, width, lane.colour(i));
      else this.#drawBar(lane, i, left, width);
    }
    for (const row of thin) row.paint();
    return bars;
  }

  #drawBar(lane, i, left, width) {
    const { context } = this;
    const top = lane.top + lane.rows[i] * ROW_HEIGHT;
    context.fillStyle = lane.colour(i);
    context.fillRect(left, top, width > 4 ? width - 0.7 : width, ROW_HEIGHT - 1);
    if (width > 20) {
      context.fillStyle = isDark(lane.colour(i)) ? "white" : "#1c2430";
      this.#text(lane.label(i), left + 3, top + ROW_HEIGHT / 2, width - 6);
    }
  }

  // Cuts it to fit, unless too little would be left to read.
  #text(text, x, y, room) {
    const share = room / this.context.measureText(text).width;
    const kept = Math.floor(text.length * share) - 2;
    if (share >= 1) this.context.fillText(text, x, y);
    else if (kept >= 5) this.context.fillText(`${text.slice(0, kept)}…`, x, y);
  }

  #barAt({ offsetX, offsetY }) {
    const lane = this.lanes.find(({ top, height }) => top <= offsetY && offsetY < top + height);
    if (!lane || offsetX < TITLE_WIDTH) return null;
    const row = Math.floor((offsetY - lane.top) / ROW_HEIGHT);
    const ns = this.#ns(offsetX);
    let reachNs = REACH / this.pixelsPerNs;
    let found = null;
    for (let i = 0; i < lane.count && lane.start(i) <= ns + reachNs; i++) {
      const distanceNs = Math.max(lane.start(i) - ns, ns - lane.end(i), 0);
      if (lane.rows[i] === row && distanceNs <= reachNs) {
        reachNs = distanceNs;
        found = { lane, i };
      }
    }
    return found;
  }

  #press(event) {
    this.pressedX = event.offsetX;
    this.canvas.setPointerCapture(event.pointerId);
  }

  #move(event) {
    const tooltip = byId("tooltip");
    const bar = this.pressedX === undefined && this.#barAt(event);
    tooltip.hidden = !bar;
    this.canvas.style.cursor = bar && bar.lane.open ? "pointer" : "";
    if (bar) {
      tooltip.textContent = bar.lane.details(bar.i).filter(Boolean).join("\n");
      tooltip.style.left = "0"; // so that it is measured at its full width
      tooltip.style.left = `${Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 20)}px`;
      tooltip.style.top = `${Math.min(event.clientY + 16, innerHeight - tooltip.offsetHeight - 4)}px`;
    } else if (this.pressedX !== undefined) {
      this.context.putImageData(this.picture, 0, 0);
      this.context.fillStyle = "rgba(28, 36, 48, 0.2)";
      this.context.fillRect(this.pressedX, 0, event.offsetX - this.pressedX, this.height);
    }
  }

  #release(event) {
    const { pressedX } = this;
    if (pressedX === undefined) return;
    this.pressedX = undefined;
    this.context.putImageData(this.picture, 0, 0);
    const [from, to] = [this.#ns(pressedX), this.#ns(event.offsetX)].sort((a, b) => a - b);
    if ((to - from) * this.pixelsPerNs > REACH) {
      this.zoom([from, to]);
    } else {
      const bar = this.#barAt(event);
      bar?.lane.open?.(bar.i);
    }
  }
}
