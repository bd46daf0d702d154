// nbmem's timeline: anywidget's front end, and the script of the exported page.
// It draws the JSON of payload.py. Only that file's `html` fields are ever parsed as markup.

const SIZES = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const GREY = "#8b9099", ACCENT = "#2b7fd4", RED = "#dc5330";
const SIGNS = { error: "✕", warning: "▲", note: "●" };
const LETTER = 6.4; // the width of a letter on the chart, in pixels
const FOLD_FROM = 4; // rows under one variable

// Elements and words

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return replace(element, children);
}

function replace(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child instanceof Node || (child && typeof child === "string")));
  return element;
}

const tag = (name, attributes, ...children) => fill(document.createElement(name), attributes, children);
const shape = (name, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
const markup = (html) => html && Object.assign(document.createElement("div"), { innerHTML: html });
const faint = (text) => tag("span", { class: "nbmem-faint" }, text);
const button = (style, text, onclick, more = {}) => tag("button", { type: "button", class: style, onclick, ...more }, text);
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function grouped(items, key) {
  const groups = new Map();
  for (const item of items) {
    const name = key(item);
    if (!groups.has(name)) groups.set(name, []);
    groups.get(name).push(item);
  }
  return groups;
}

function size(bytes, signed = false) {
  let value = Math.abs(bytes), power = 0;
  for (; value >= 1023.5 && power < SIZES.length - 1; power++) value /= 1024;
  const sign = bytes < 0 ? "-" : signed && bytes > 0 ? "+" : "";
  return `${sign}${Number(value.toFixed(value >= 100 ? 0 : 1))} ${SIZES[power]}`;
}

function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 59.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds), minutes = Math.floor(whole / 60);
  return minutes < 60 ? `${minutes} min ${whole % 60} s` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

function sizeUnit(high) {
  const power = clamp(Math.floor(Math.log2(high / 2) / 10), 1, SIZES.length - 1);
  return [1024 ** power, SIZES[power]];
}

function timeUnit(low, high) {
  if (high - low >= 120) return high - low >= 7200 ? [3600, "h"] : [60, "min"];
  return high >= 1 ? [1, "s"] : [1e-3, "ms"];
}

/** About `count` round values from `low` to `high`, each with its label. */
function ticks(low, high, count, [unit, name]) {
  const least = (high - low) / unit / count, power = 10 ** Math.floor(Math.log10(least));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= least);
  const found = [];
  for (let index = Math.ceil(low / unit / step); index * step * unit <= high; index++) {
    found.push([index * step * unit, index ? `${Number((index * step).toPrecision(10))} ${name}` : "0"]);
  }
  return found;
}

/** The index of the last item whose key is at most `value`, or -1. */
function floorIndex(items, value, key = (item) => item) {
  let low = 0, high = items.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (key(items[middle]) <= value) low = middle + 1;
    else high = middle;
  }
  return low - 1;
}

function swatch({ colour, dash, filled }) {
  return shape("svg", { width: 16, height: 10, "aria-hidden": "true" },
    filled && shape("rect", { y: 4, width: 16, height: 6, fill: colour, opacity: 0.25 }),
    shape("path", { d: `M0 ${filled ? 4 : 5}h16`, stroke: colour, "stroke-width": 2, "stroke-dasharray": dash.join(" ") }));
}

// A track's samples

function valueAt({ times, values, stepped }, time) {
  const index = floorIndex(times, time);
  if (index < 0) return null;
  if (index === times.length - 1) return time <= times[index] + 1e-9 ? values[index] : null;
  if (stepped) return values[index];
  return values[index] + ((values[index + 1] - values[index]) * (time - times[index])) / (times[index + 1] - times[index]);
}

/** Calls `visit(time, value)` for each corner of the track's line between two times. */
function eachCorner(track, from, to, visit) {
  const { times, values, stepped } = track;
  let previous = from > times[0] ? valueAt(track, from) : null;
  if (previous !== null) visit(from, previous);
  let index = floorIndex(times, from - 1e-9) + 1;
  for (; index < times.length && times[index] <= to; index++) {
    if (stepped && previous !== null) visit(times[index], previous);
    visit(times[index], (previous = values[index]));
  }
  if (previous !== null && index < times.length) visit(to, valueAt(track, to));
}

/** A line that keeps the first, lowest, highest and last value in each column of pixels: no peak is lost. */
class Outline {
  constructor() {
    this.columns = [];
    this.highest = 0;
  }

  add(x, value) {
    const column = this.columns.at(-1);
    this.highest = Math.max(this.highest, value);
    if (!column || Math.round(column.x) !== Math.round(x)) {
      this.columns.push({ x, first: value, low: value, high: value, last: value });
    } else {
      column.low = Math.min(column.low, value);
      column.high = Math.max(column.high, value);
      column.last = value;
    }
  }

  path(y) {
    const corners = this.columns.map(({ x, first, low, high, last }) => {
      const turns = low === high ? [] : first <= last ? [low, high, last] : [high, low, last];
      return `${x.toFixed(1)} ${y(first).toFixed(1)}${turns.map((value) => `V${y(value).toFixed(1)}`).join("")}`;
    });
    return `M${corners.join("L")}`;
  }
}

// The chart

/** Draws the cells end to end. Positions on that axis are called `at`; `state.zoom` is a range of them. */
class Chart {
  constructor(state) {
    this.state = state;
    this.base = shape("g", {});
    this.overlay = shape("g", { "pointer-events": "none" });
    this.svg = shape("svg", { "aria-hidden": "true" }, this.base, this.overlay);
    this.tip = tag("div", { class: "nbmem-tip", hidden: true });
    this.element = tag("div", {
      class: "nbmem-chart", tabindex: 0, role: "application",
      "aria-label": "Memory over time. Left and right arrows read values; plus and minus zoom; up and down choose a cell.",
    }, this.svg, this.tip);
    this.cursor = null;
  }

  load(cells, selectable) {
    this.total = 0;
    for (const [index, cell] of cells.entries()) {
      Object.assign(cell, { index, start: this.total });
      this.total += cell.width;
    }
    Object.assign(this, { cells, selectable });
  }

  get range() { return this.state.zoom ?? [0, this.total]; }
  x(at) { return this.left + ((at - this.range[0]) / (this.range[1] - this.range[0])) * (this.right - this.left); }
  at(x) { return this.range[0] + clamp((x - this.left) / (this.right - this.left), 0, 1) * (this.range[1] - this.range[0]); }
  xOf(cell, time) { return this.x(cell.start + (time / cell.seconds) * cell.width); }
  timeIn(cell, at) { return clamp((at - cell.start) / cell.width, 0, 1) * cell.seconds; }
  cellAt(at) { return this.cells[Math.max(0, floorIndex(this.cells, at, (cell) => cell.start))]; }
  edges(cell) { return [Math.max(this.left, this.x(cell.start)), Math.min(this.right, this.x(cell.start + cell.width))]; }
  inside(x) { return x >= this.left - 0.5 && x <= this.right + 0.5; }

  zoomTo(from, to) {
    const length = clamp(to - from, this.total * 1e-7, this.total), start = clamp(from, 0, this.total - length);
    this.state.zoom = length < this.total * 0.9999 ? [start, start + length] : null;
  }

  draw() {
    const width = this.element.clientWidth;
    if (!width || !this.cells?.length) return;
    Object.assign(this, { left: 62, right: Math.max(100, width - 8), top: this.selectable ? 44 : 20 });
    this.visible = this.cells.slice(this.cellAt(this.range[0]).index, this.cellAt(this.range[1] - this.total * 1e-12).index + 1);
    const names = new Set(this.cells.flatMap((cell) => cell.tracks.map((track) => track.panel)));
    this.bottom = this.top - 22;
    this.panels = [...(names.size ? names : ["RAM"])].map((name, index) => {
      const panel = this.measure(name, this.bottom + 22, index ? 96 : names.size > 2 ? 120 : 164);
      this.bottom = panel.top + panel.height;
      return panel;
    });
    this.svg.setAttribute("height", this.bottom + 20);
    replace(this.base, this.selectable && this.strip(), this.timeAxis(), this.epochs(),
      this.panels.map((panel) => this.panel(panel, names.size > 1)), this.findings());
    this.drawCursor();
  }

  /** A panel's lines and scale, for what is in view. */
  measure(name, top, height) {
    const lines = [], open = new Map(), limits = new Map();
    for (const cell of this.visible) {
      const [from, to] = this.range.map((at) => this.timeIn(cell, at));
      const start = this.x(cell.start), scale = (this.xOf(cell, cell.seconds) - start) / cell.seconds;
      for (const track of cell.tracks) {
        if (track.panel !== name || this.state.hidden.has(track.name)) continue;
        let line = open.get(track.name);
        if (line?.until !== cell.index - 1) lines.push((line = { track, outline: new Outline() }));
        open.set(track.name, Object.assign(line, { until: cell.index }));
        eachCorner(track, from, to, (time, value) => line.outline.add(start + time * scale, value));
        if (track.limit) limits.set(track.name, track);
      }
    }
    const highest = Math.max(1024, ...lines.map((line) => line.outline.highest));
    // Ranks on one host share a limit, which is then drawn once.
    const distinct = [...grouped(limits.values(), (track) => track.limit).values()].map(([track]) => track);
    const near = distinct.filter((track) => this.state.limits || track.limit <= 2 * highest);
    const ceiling = 1.12 * Math.max(highest, ...near.map((track) => track.limit));
    const y = (value) => top + height * (1 - value / ceiling);
    const drawn = lines.filter((line) => line.outline.columns.length);
    return { name, top, height, ceiling, y, lines: drawn, near, far: distinct.filter((track) => !near.includes(track)) };
  }

  label(x, y, text, anchor = "start", style = null) {
    return shape("text", { x, y: y + 4, "text-anchor": anchor, class: style }, text);
  }

  rule(y, attributes) {
    return shape("path", { d: `M${this.left} ${Math.round(y) + 0.5}H${this.right}`, stroke: GREY, ...attributes });
  }

  panel(panel, titled) {
    const { y, top, height } = panel;
    const grid = ticks(0, panel.ceiling, Math.floor(height / 28), sizeUnit(panel.ceiling)).map(([value, text]) => [
      this.rule(y(value), { opacity: value ? 0.2 : 0.6 }),
      panel.lines.length > 0 && this.label(this.left - 7, y(value), text, "end"),
    ]);
    const lines = panel.lines.map(({ track, outline }) => {
      const d = outline.path(y);
      return [
        track.filled && shape("path", { d: `${d}V${y(0)}H${outline.columns[0].x}Z`, fill: track.colour, opacity: 0.14 }),
        shape("path", { d, class: "nbmem-track", "data-track": track.name, stroke: track.colour, "stroke-dasharray": track.dash.join(" ") }),
      ];
    });
    const limits = panel.near.map((track) => {
      const under = panel.lines.filter((line) => line.track.name === track.name).map((line) => line.outline.columns);
      const left = under[0]?.[0].x ?? this.left, right = under.at(-1)?.at(-1).x ?? this.right;
      const text = `${track.name.startsWith("rank") ? "" : track.name} limit ${size(track.limit)}`.trim();
      return [
        shape("path", { class: "nbmem-limit", d: `M${left} ${y(track.limit)}H${right}`, stroke: track.colour, "stroke-dasharray": "4 4" }),
        track.limit > panel.ceiling / 5 && this.label(Math.min(Math.max(left + 4, this.left + (titled ? 60 : 4)), this.right - LETTER * text.length),
          y(track.limit) - 8, text, "start", "nbmem-note"),
      ];
    });
    return [grid, lines, limits, this.peaks(panel), titled && this.label(this.left + 4, top + 4, panel.name, "start", "nbmem-strong nbmem-note")];
  }

  /** The pins of one kind that are in view, with those that would overlap an earlier one left out. */
  pins(kind, gap, order = () => 0) {
    const found = this.visible.flatMap((cell) =>
      cell.pins.filter((pin) => pin.kind === kind).map((pin) => ({ ...pin, cell, x: this.xOf(cell, pin.time) })));
    const kept = [];
    for (const pin of found.filter(({ x }) => this.inside(x)).sort((a, b) => order(a) - order(b))) {
      if (kept.every((other) => Math.abs(other.x - pin.x) >= gap || other.track !== pin.track)) kept.push(pin);
    }
    return kept;
  }

  peaks({ name, y }) {
    const shown = this.pins("peak", 24, (pin) => -pin.value).filter(({ cell, track }) =>
      cell.tracks[track].panel === name && !this.state.hidden.has(cell.tracks[track].name));
    return shown.map(({ x, value, colour, label }, index) => {
      const flipped = x > (this.left + this.right) / 2;
      return [
        shape("path", { class: "nbmem-dot nbmem-peak", d: `M${x} ${y(value) - 5}l5 5l-5 5l-5 -5z`, fill: colour }),
        !index && this.label(x + (flipped ? -8 : 8), y(value) - 8, label, flipped ? "end" : "start", "nbmem-note"),
      ];
    });
  }

  epochs() {
    const d = this.pins("epoch", 14).map(({ x }) => `M${Math.round(x) + 0.5} ${this.top - 4}V${this.bottom}`).join("");
    return d && shape("path", { d, class: "nbmem-epochs", stroke: GREY, "stroke-dasharray": "2 3", opacity: 0.7 });
  }

  findings() {
    const pins = this.pins("finding", 12, (pin) => Object.keys(SIGNS).indexOf(pin.severity)).sort((a, b) => a.x - b.x);
    return pins.map(({ x, severity, colour, label }, index) => [
      shape("text", { class: "nbmem-strong nbmem-finding", x, y: this.top - 6, "text-anchor": "middle", style: `fill:${colour}` }, SIGNS[severity]),
      x - (pins[index - 1]?.x ?? 0) > LETTER * label.length + 20 && this.label(x - 9, this.top - 10, label, "end"),
    ]);
  }

  timeAxis() {
    return this.visible.map((cell) => {
      const [left, right] = this.edges(cell), [from, to] = this.range.map((at) => this.timeIn(cell, at));
      if (right - left < 44) return null;
      if (right - left < 0.6 * (this.right - this.left)) return this.label((left + right) / 2, this.bottom + 11, duration(cell.took), "middle");
      return ticks(from, to, Math.max(2, (right - left) / 80), timeUnit(from, to)).map(([time, text]) => {
        const x = this.xOf(cell, time), reach = (LETTER * text.length) / 2;
        const fits = x + reach < right + 6 && (x - reach > left || cell === this.visible[0]);
        return fits && this.label(x, this.bottom + 11, text, "middle", "nbmem-time");
      });
    });
  }

  /** The row of cells above the panels, and their bands behind them. */
  strip() {
    const { selected } = this.state, tabs = { plain: "", chosen: "" }, bands = { odd: "", chosen: "" }, labels = [], taken = [];
    for (const cell of this.visible) {
      const [left, right] = this.edges(cell), gap = right - left > 5 ? 1 : 0;
      const band = `M${left} 24H${Math.max(right, left + 1)}V${this.bottom}H${left}Z`;
      tabs[selected.has(cell.index) ? "chosen" : "plain"] += `M${left + gap} 2H${Math.max(right - gap, left + 1)}V22H${left + gap}Z`;
      if (selected.has(cell.index)) bands.chosen += band;
      else if (gap && cell.index % 2) bands.odd += band;
    }
    const first = (cell) => (selected.size === 1 && selected.has(cell.index) ? Infinity : cell.width);
    for (const cell of [...this.visible].sort((a, b) => first(b) - first(a))) {
      const [left, right] = this.edges(cell);
      const whole = cell.label.length > 30 ? `${cell.label.slice(0, 29)}…` : cell.label;
      const text = right - left < LETTER * whole.length ? whole.replace(/^In \[(\d+)\]$/, "$1") : whole;
      const half = (LETTER * text.length) / 2 + (right - left < 14 ? 14 : 1);
      const middle = clamp((left + right) / 2, this.left + half - 2, this.right - half + 2);
      if (taken.some(([other, reach]) => Math.abs(middle - other) < half + reach)) continue;
      taken.push([middle, half]);
      labels.push(fill(this.label(middle, 12, "", "middle", selected.has(cell.index) && "nbmem-strong"),
        { style: cell.trouble && `fill:${RED};fill-opacity:1` }, [text]));
    }
    const paths = (entries) => entries.map(([d, fill, opacity]) => d && shape("path", { d, fill, opacity }));
    return [
      paths([[bands.odd, GREY, 0.07], [bands.chosen, ACCENT, 0.09]]),
      shape("g", { class: "nbmem-strip" }, paths([[tabs.plain, GREY, 0.18], [tabs.chosen, ACCENT, 0.35]]), labels),
    ];
  }

  /** What is under the cursor. Of the values within reach the highest is given, so a spike can be read. */
  reading(x, reach) {
    const cell = this.cellAt(this.at(x));
    const [from, time, to] = [x - reach, x, x + reach].map((near) => this.timeIn(cell, this.at(near)));
    const values = cell.tracks.filter((track) => !this.state.hidden.has(track.name)).map((track) => {
      let value = valueAt(track, time);
      eachCorner(track, from, to, (_, near) => (value = Math.max(value ?? 0, near)));
      return { track, value };
    });
    const panelIndex = ({ track }) => this.panels.findIndex((panel) => panel.name === track.panel);
    values.sort((a, b) => panelIndex(a) - panelIndex(b));
    const line = cell.lines[floorIndex(cell.lines, time, ([start]) => start)]?.[1];
    const pins = cell.pins.filter((pin) => Math.abs(this.xOf(cell, pin.time) - x) <= 7).slice(0, 5);
    const code = cell.source.split("\n")[line - cell.firstLine]?.trim();
    return { cell, time, values: values.filter(({ value }) => value !== null), line, code, pins };
  }

  drawCursor() {
    const { cursor, tip } = this;
    tip.hidden = !cursor || cursor.from !== undefined;
    if (!cursor || !this.panels) return replace(this.overlay);
    const x = clamp(cursor.x, this.left, this.right), top = this.top - 16;
    if (cursor.from !== undefined) {
      const from = clamp(cursor.from, this.left, this.right), [y, end] = cursor.onStrip ? [2, 22] : [top, this.bottom];
      return replace(this.overlay, shape("rect", { x: Math.min(x, from), width: Math.abs(x - from), y, height: end - y, fill: ACCENT, opacity: 0.22 }));
    }
    const { cell, time, values, line, code, pins } = this.reading(x, cursor.reach ?? 2);
    const panelOf = (track) => this.panels.find((panel) => panel.name === track.panel);
    replace(this.overlay, shape("path", { d: `M${x} ${top}V${this.bottom}`, stroke: "currentColor", opacity: 0.4 }),
      values.map(({ track, value }) => track.sampled && shape("circle", { class: "nbmem-dot", cx: x, cy: panelOf(track).y(value), r: 4, fill: track.colour })));
    replace(tip,
      tag("div", {}, faint([this.selectable && cell.label, time >= 1 && time < 60 ? `${time.toFixed(2)} s` : duration(time)].filter(Boolean).join(" · "))),
      values.slice(0, 12).map(({ track, value }) =>
        tag("div", {}, swatch(track), track.name.startsWith("rank") ? `${track.name} ${track.panel}` : track.name,
          tag("b", {}, track.sampled ? size(value) : [...new Set([size(track.values[0]), size(track.values.at(-1))])].join(" → ")))),
      pins.map((pin) => tag("div", {}, tag("span", { style: `color:${pin.colour};width:16px;text-align:center` },
        SIGNS[pin.severity] ?? (pin.kind === "peak" ? "◆" : "┊")), pin.label)),
      line > 0 && tag("div", { class: "nbmem-line" }, faint(`line ${line}`), code && tag("span", { class: "nbmem-mono" }, code.slice(0, 200))));
    const room = this.element.clientWidth - tip.offsetWidth;
    tip.style.left = `${clamp(x + 14 <= room ? x + 14 : x - 14 - tip.offsetWidth, 0, room)}px`;
    tip.style.top = `${clamp((cursor.y ?? this.top) + 14, this.top - 16, Math.max(0, this.bottom + 18 - tip.offsetHeight))}px`;
  }
}

// Pointer and keyboard

function zoomBy(chart, factor, x) {
  const [from, to] = chart.range, fixed = chart.at(x);
  chart.zoomTo(fixed - (fixed - from) * factor, fixed + (to - fixed) * factor);
}

function panBy(chart, pixels) {
  const [from, to] = chart.range, shift = (pixels / (chart.right - chart.left)) * (to - from);
  chart.zoomTo(from + shift, to + shift);
}

function listenToPointer(chart, { redraw, choose }) {
  const { element } = chart;
  const place = (event) => {
    const box = element.getBoundingClientRect();
    return { x: event.clientX - box.left, y: event.clientY - box.top };
  };
  const indexAt = (x) => chart.cellAt(chart.at(x)).index;
  const point = (cursor) => {
    chart.cursor = cursor;
    chart.drawCursor();
  };
  let pressed = null;
  element.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    pressed = place(event);
    element.setPointerCapture(event.pointerId);
    // Now, or the notebook finds no focus in the cell that the press activates, and gives it to the cell.
    element.focus({ preventScroll: true, focusVisible: false });
  });
  // With Shift held, the notebook would take the press as a selection of its own cells.
  element.addEventListener("mousedown", (event) => event.shiftKey && (event.preventDefault(), event.stopPropagation()));
  element.addEventListener("pointermove", (event) => {
    const here = place(event), dragging = pressed && Math.abs(here.x - pressed.x) > 4;
    if (dragging) point({ ...here, from: pressed.x, onStrip: chart.selectable && pressed.y < 24 });
    else point(here.x >= chart.left - 4 ? here : null);
  });
  element.addEventListener("pointerup", (event) => {
    if (!pressed) return;
    const here = place(event), { from, onStrip } = chart.cursor ?? {};
    pressed = null;
    chart.cursor = here;
    if (from === undefined) choose(indexAt(here.x), { extend: event.shiftKey, toggle: event.ctrlKey || event.metaKey });
    else if (onStrip) choose(indexAt(here.x), { extend: true, anchor: indexAt(from) });
    else if (chart.at(from) !== chart.at(here.x)) chart.zoomTo(chart.at(Math.min(from, here.x)), chart.at(Math.max(from, here.x)));
    redraw();
  });
  for (const name of ["pointerleave", "pointercancel"]) element.addEventListener(name, () => point((pressed = null)));
  element.addEventListener("dblclick", (event) => {
    const cell = chart.cells[indexAt(place(event).x)];
    if (chart.state.zoom) chart.state.zoom = null;
    else chart.zoomTo(cell.start, cell.start + cell.width);
    redraw();
  });
  element.addEventListener("wheel", (event) => {
    const sideways = Math.abs(event.deltaX) > Math.abs(event.deltaY) ? event.deltaX : event.shiftKey && event.deltaY;
    if (event.ctrlKey || event.metaKey) zoomBy(chart, Math.exp(clamp(event.deltaY, -40, 40) / 100), place(event).x);
    else if (sideways && chart.state.zoom) panBy(chart, sideways);
    else return; // a plain wheel scrolls the notebook
    event.preventDefault();
    redraw();
  }, { passive: false });
}

function listenToKeys(chart, { redraw, step, say }) {
  const middle = () => chart.cursor?.x ?? (chart.left + chart.right) / 2;
  const moveTo = (x) => {
    if (!chart.inside(x)) panBy(chart, x - clamp(x, chart.left, chart.right));
    chart.cursor = { x: clamp(x, chart.left, chart.right), reach: 5 };
  };
  const actions = {
    ArrowLeft: (event) => moveTo(middle() - (event.shiftKey ? 50 : 10)),
    ArrowRight: (event) => moveTo(middle() + (event.shiftKey ? 50 : 10)),
    Home: () => moveTo(chart.left),
    End: () => moveTo(chart.right),
    "+": () => zoomBy(chart, 0.5, middle()),
    "=": () => zoomBy(chart, 0.5, middle()),
    "-": () => zoomBy(chart, 2, middle()),
    0: () => (chart.state.zoom = null),
    ArrowUp: (event) => step(-1, event.shiftKey),
    ArrowDown: (event) => step(1, event.shiftKey),
  };
  chart.element.addEventListener("keydown", (event) => {
    const choosing = event.key === "ArrowUp" || event.key === "ArrowDown";
    if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey || (choosing && !chart.selectable)) return;
    event.preventDefault();
    event.stopPropagation();
    actions[event.key](event);
    redraw();
    if (!choosing && chart.cursor) say(chart.tip.innerText);
  });
  chart.element.addEventListener("blur", () => {
    chart.cursor = null;
    chart.drawCursor();
  });
}

/** Keeps the keys that work in the view from also being JupyterLab's shortcuts, and leaves it the rest. */
function claimKeys(root) {
  const claim = (event) => {
    const plain = !(event.ctrlKey || event.metaKey || event.altKey || (event.shiftKey && event.key === "Enter"));
    const ours = /^(Arrow.*|Home|End|Enter|[-+=0 ])$/.test(event.key) || event.target.localName === "input";
    // On the target itself: a shortcut for `:focus` matches there, before an ancestor's mark is read.
    if (root.contains(event.target)) event.target.toggleAttribute("data-lm-suppress-shortcuts", plain && ours);
  };
  window.addEventListener("keydown", claim, true); // before JupyterLab's own listener
  return () => window.removeEventListener("keydown", claim, true);
}

// Tables

/**
 * A table that sorts, filters and opens rows that have `children`.
 * A column is {name, text(row), key?(row), draw?(row), style?}; one with a `key` sorts largest first.
 */
function table(title, allColumns, rows, sortedBy) {
  const columns = allColumns.filter((column) => rows.some((row) => [row, ...(row.children ?? [])].some(column.text)));
  const view = { column: columns.find(({ name }) => name === sortedBy), descending: true, words: [], most: 12, open: new Set() };
  const body = tag("tbody", { class: rows.some((row) => row.children) && "nbmem-opens" });
  const more = button("nbmem-chip nbmem-link", "", () => update({ most: view.most + 200 }));
  const headers = columns.map((column) => tag("th", { scope: "col", class: column.style?.replace("nbmem-mono", "") },
    button(null, column.name, () => update({ column, descending: view.column === column ? !view.descending : Boolean(column.key) }))));
  const filter = tag("input", {
    type: "search", placeholder: "Filter", "aria-label": `Filter ${title}`,
    oninput: () => update({ words: filter.value.toLowerCase().split(/\s+/).filter(Boolean) }),
  });
  const collator = new Intl.Collator("en", { numeric: true });

  function sorted(some) {
    if (!view.column) return some;
    const { key, text } = view.column, sign = view.descending ? -1 : 1;
    return [...some].sort((a, b) => sign * (key ? key(a) - key(b) : collator.compare(text(a), text(b))));
  }

  function matches(row) {
    const text = columns.map((column) => column.text(row)).join(" ").toLowerCase();
    return view.words.every((word) => text.includes(word));
  }

  function line(row, isChild) {
    const cells = columns.map((column) =>
      tag("td", { class: column.style, title: column.style?.includes("wide") && column.text(row) }, column.draw?.(row) ?? column.text(row)));
    const element = tag("tr", { class: isChild && "nbmem-child" }, cells);
    if (!row.children) return element;
    // Opening changes only this row's children, so the button keeps the keyboard's focus.
    let inside = [];
    const opener = button(null, cells[0].textContent, () => set(!view.open.has(row)));
    const set = (open) => {
      view.open[open ? "add" : "delete"](row);
      opener.setAttribute("aria-expanded", open);
      for (const child of inside) child.remove();
      inside = open ? sorted(row.children).map((child) => line(child, true)) : [];
      element.after(...inside);
    };
    replace(cells[0], opener, faint(` ${counted(row.children.length, "row")}`));
    set(view.open.has(row));
    return [element, inside];
  }

  function update(changes) {
    Object.assign(view, changes);
    const found = sorted(view.words.length ? rows.flatMap((row) => row.children ?? [row]).filter(matches) : rows);
    replace(body, found.slice(0, view.most).map((row) => line(row, false)),
      !found.length && tag("tr", {}, tag("td", { colspan: columns.length }, faint("Nothing matches."))));
    more.hidden = found.length <= view.most;
    more.textContent = `Show ${counted(Math.min(200, found.length - view.most), "more row")}`;
    for (const [index, header] of headers.entries()) {
      if (columns[index] === view.column) header.setAttribute("aria-sort", view.descending ? "descending" : "ascending");
      else header.removeAttribute("aria-sort");
    }
  }

  update({});
  return tag("div", { class: "nbmem-table" },
    tag("div", { class: "nbmem-bar" }, tag("b", {}, title), sum(rows, (row) => row.children?.length ?? 1) > 3 && tag("span", { class: "nbmem-end" }, filter)),
    tag("div", { class: "nbmem-scroll" }, tag("table", { "aria-label": title }, tag("thead", {}, tag("tr", {}, headers)), body)),
    tag("div", { class: "nbmem-bar", hidden: rows.length <= 12 && !rows.some((row) => row.children?.length > 12) }, more));
}

function merged(rows) {
  const common = (field) => (rows.every((row) => row[field] === rows[0][field]) ? rows[0][field] : "");
  const [dtype, shape, line] = ["dtype", "shape", "line"].map(common);
  return { ...rows[0], dtype, shape, line, count: sum(rows, (row) => row.count), bytes: sum(rows, (row) => row.bytes) };
}

/** What the cells changed together: a tensor that one made and another freed is no row. */
function netRows(cells) {
  const rows = cells.filter((cell) => cell.isDiff).flatMap((cell) =>
    cell.rows.map((row) => ({ ...row, line: row.line ? `${cell.label}:${row.line}` : cell.label })));
  const alike = grouped(rows, (row) => JSON.stringify([row.holder, row.device, row.dtype, row.shape]));
  return [...alike.values()].map((same) => {
    const net = merged(same);
    return { ...net, line: same.findLast((row) => row.bytes < 0 === net.bytes < 0)?.line };
  }).filter((row) => row.bytes || row.count);
}

function tensorTable(title, flat, signed, origin = "line") {
  if (!flat.length) return null;
  const groups = grouped(flat, (row) => (row.group ? JSON.stringify([row.group, row.device, row.bytes < 0]) : row));
  const rows = [...groups.values()].flatMap((same) =>
    same.length < FOLD_FROM ? same : [{ ...merged(same), holder: same[0].group, children: same }]);
  const largest = rows.reduce((most, row) => Math.max(most, Math.abs(row.bytes)), 1);
  const meter = (row) => tag("span", { class: "nbmem-meter" },
    tag("i", { class: row.bytes < 0 && "nbmem-freed", style: `width:${(100 * Math.abs(row.bytes)) / largest}%` }));
  const several = flat.some((row) => row.device !== flat[0].device);
  return table(title, [
    { name: "holder", style: "nbmem-mono nbmem-wide", text: (row) => row.holder },
    { name: "count", style: "nbmem-number", text: (row) => Math.abs(row.count).toLocaleString("en"), key: (row) => Math.abs(row.count) },
    { name: "shape", style: "nbmem-mono nbmem-minor", text: (row) => row.shape },
    { name: "dtype", style: "nbmem-minor", text: (row) => row.dtype },
    { name: "device", style: several ? "" : "nbmem-minor", text: (row) => row.device },
    {
      name: "size", style: "nbmem-number", text: (row) => size(row.bytes, signed), key: (row) => Math.abs(row.bytes),
      draw: (row) => [size(row.bytes, signed), meter(row)],
    },
    { name: origin, style: "nbmem-number", text: (row) => String(row.line ?? "") },
  ], rows, "size");
}

const tensorChange = (cell) => sum(Object.values(cell.devices), (use) => use.change);
const highestUse = (cell) => Object.values(cell.devices).reduce((a, b) => (b.peak > a.peak ? b : a), { peak: 0 });
const peakText = ({ peak, exact }) => (peak ? `${exact ? "" : "≥ "}${size(peak)}` : "");
const cellLink = (cell, choose) => button("nbmem-link nbmem-mono", cell.label, () => choose(cell.index, { reveal: true }));

function cellTable(cells, choose) {
  const change = (bytes) => (bytes ? size(bytes, true) : "");
  const opening = (cell) => /^[ \t]*(?!%%)[^\s#].{0,120}/m.exec(cell.source)?.[0].trim() ?? "";
  return table("Cells", [
    { name: "cell", text: (cell) => cell.label, draw: (cell) => cellLink(cell, choose) },
    { name: "code", style: "nbmem-mono nbmem-wide nbmem-minor", text: opening },
    { name: "time", style: "nbmem-number nbmem-minor", text: (cell) => duration(cell.took), key: (cell) => cell.took },
    { name: "tensors", style: "nbmem-number", text: (cell) => change(tensorChange(cell)), key: tensorChange },
    { name: "peak", style: "nbmem-number", text: (cell) => peakText(highestUse(cell)), key: (cell) => highestUse(cell).peak },
    { name: "process", style: "nbmem-number", text: (cell) => change(cell.process), key: (cell) => cell.process ?? 0 },
    { name: "findings", style: "nbmem-minor", text: (cell) => [cell.trouble, ...cell.rules].filter(Boolean).join(", ") },
  ], cells);
}

// What is shown under the chart

function sourceFold({ source, firstLine }) {
  const lines = source.trimEnd().split("\n").map((text, index) => [tag("span", {}, `${String(firstLine + index).padStart(3)}  `), `${text}\n`]);
  return source.trim() && tag("details", { class: "nbmem-fold" }, tag("summary", {}, "Source"), tag("pre", { class: "nbmem-source nbmem-mono" }, lines));
}

function oneCell(cell, withSource) {
  const title = cell.isDiff ? "Tensors that came and went" : "The largest holders, when last counted";
  const { results, breakdown, remarks } = cell.html;
  return [markup(results), markup(breakdown), tensorTable(title, cell.rows, cell.isDiff), markup(remarks), withSource && sourceFold(cell)];
}

function netVerdict(cells) {
  const fact = (name, value, aside) => tag("span", {}, `${name} `, tag("b", {}, value), aside && faint(aside));
  const change = (bytes) => (bytes ? size(bytes, true) : "unchanged");
  const devices = grouped(cells.flatMap((cell) => Object.entries(cell.devices)), ([name]) => name);
  const fullest = cells.reduce((a, b) => (highestUse(b).peak > highestUse(a).peak ? b : a));
  return tag("div", { class: "nbmem-facts" },
    fact("", counted(cells.length, "cell"), ` in ${duration(sum(cells, (cell) => cell.took))}`),
    [...devices].map(([name, uses]) => fact(devices.size === 1 && name === "cpu" ? "tensors" : name, change(sum(uses, ([, use]) => use.change)))),
    highestUse(fullest).peak > 0 && fact("peak", peakText(highestUse(fullest)), `, ${fullest.label}`),
    cells.some((cell) => cell.process !== null) && fact("process", change(sum(cells, (cell) => cell.process ?? 0))));
}

function gist(cell) {
  const rules = [...grouped(cell.pins.filter((pin) => pin.kind === "finding"), (pin) => pin.label).values()];
  const named = rules.map(([{ colour, severity, label }]) => tag("span", { class: "nbmem-rule" }, tag("small", { style: `color:${colour}` }, SIGNS[severity]), ` ${label}`));
  return named.length ? [tag("span", { class: "nbmem-mono nbmem-faint" }, cell.label), named] : markup(cell.html.verdict).querySelector("span");
}

function severalCells(cells, choose, unfolded) {
  const waiting = cells.filter((cell) => cell.html.results), results = tag("div", {});
  const open = unfolded && waiting.length <= 8;
  const more = button("nbmem-chip nbmem-link", "", () => showSome());
  function showSome() {
    results.append(...waiting.splice(0, 12).map((cell) =>
      tag("details", { class: "nbmem-found", open: open ? "" : null }, tag("summary", {}, gist(cell)), markup(cell.html.results))));
    more.hidden = !waiting.length;
    more.textContent = `Show more (${counted(waiting.length, "cell")} left)`;
  }
  showSome();
  return [results, more, tensorTable("Net change in tensors", netRows(cells), true, "from"), cellTable(cells, choose)];
}

// The whole view

/** Puts the view into `host`. `state` outlives it, so a second view of one widget opens as the first was left. */
export function mount(host, state) {
  Object.assign(state, { hidden: new Set(), zoom: null, limits: false, selected: new Set(), anchor: null, head: null, ...state });
  let data = null, legendNames = null;
  const chart = new Chart(state);
  const legend = tag("span", { class: "nbmem-legend" }), status = tag("span", { class: "nbmem-running" });
  const limits = button("nbmem-chip", "", () => set({ limits: !state.limits }), { title: "Scale the chart to show every limit" });
  const reset = button("nbmem-chip nbmem-outlined", "Reset zoom", () => (set({ zoom: null }), chart.element.focus({ preventScroll: true })));
  const hint = tag("div", { class: "nbmem-hint", "aria-hidden": "true" });
  const figure = tag("div", {}, tag("div", { class: "nbmem-bar" }, legend, tag("span", { class: "nbmem-end" }, limits, reset, status)), chart.element, hint);
  const verdict = tag("div", {}), detail = tag("div", { class: "nbmem-detail" });
  const all = button("nbmem-chip nbmem-outlined", "All cells", () => select([]));
  const [back, forth] = [["‹", -1, "Previous cell"], ["›", 1, "Next cell"]].map(([sign, by, name]) =>
    button("nbmem-chip nbmem-outlined", sign, () => step(by, false), { "aria-label": name, title: name }));
  const paging = tag("span", { class: "nbmem-bar" }, all, back, forth);
  const heading = tag("div", { class: "nbmem-heading" }, verdict, paging);
  const spoken = tag("div", { class: "nbmem-unseen", "aria-live": "polite" }), twinStyle = tag("style", {});
  const root = tag("div", { class: "nbmem tex2jax_ignore mathjax_ignore" }, twinStyle, figure, heading, detail, spoken);

  function set(changes) {
    Object.assign(state, changes);
    redraw();
  }

  function redraw() {
    root.classList.toggle("nbmem-narrow", root.clientWidth < 560);
    chart.draw();
    const far = chart.panels?.flatMap((panel) => panel.far) ?? [];
    replace(limits, swatch({ colour: GREY, dash: [4, 3] }), far.length === 1 ? `limit ${size(far[0].limit)}` : "limits");
    limits.setAttribute("aria-pressed", state.limits);
    limits.hidden = !far.length && !state.limits;
    reset.hidden = !state.zoom;
  }

  function drawLegend() {
    const tracks = new Map(data.cells.flatMap((cell) => cell.tracks.map((track) => [track.name, track])));
    const names = JSON.stringify([...tracks.keys()]);
    if (names === legendNames) return; // a live update must not take a button from under the pointer
    legendNames = names;
    replace(legend, [...tracks].map(([name, track]) => button("nbmem-chip", [swatch(track), name], ({ currentTarget }) => {
      if (!state.hidden.delete(name)) state.hidden.add(name);
      currentTarget.setAttribute("aria-pressed", !state.hidden.has(name));
      redraw();
    }, { "aria-pressed": String(!state.hidden.has(name)) })));
  }

  function drawDetail() {
    const cells = state.selected.size ? data.cells.filter((cell) => state.selected.has(cell.index)) : data.cells;
    heading.hidden = data.mode !== "cells";
    paging.hidden = !chart.selectable;
    all.hidden = !state.selected.size;
    if (!cells.length) return replace(verdict, faint("No cell has been tracked."));
    if (data.mode === "running") return replace(detail);
    replace(verdict, cells.length > 1 ? netVerdict(cells) : markup(cells[0].html.verdict));
    replace(detail, cells.length > 1 ? severalCells(cells, choose, state.unfolded) : oneCell(cells[0], data.mode === "cells"));
  }

  function select(indices) {
    set({ selected: new Set(indices) });
    drawDetail();
    spoken.textContent = verdict.innerText;
  }

  function choose(index, { extend, toggle, reveal, anchor = state.anchor } = {}) {
    if (!chart.selectable) return;
    const from = extend && state.selected.size + (anchor !== state.anchor) ? (anchor ?? index) : index;
    Object.assign(state, { anchor: from, head: index });
    const run = Array.from({ length: Math.abs(index - from) + 1 }, (_, offset) => Math.min(from, index) + offset);
    const others = [...state.selected].filter((other) => other !== index);
    const { start, width } = chart.cells[index], [low, high] = chart.range;
    if (start + width <= low || start >= high) chart.zoomTo(start + width / 2 - (high - low) / 2, start + width / 2 + (high - low) / 2);
    select(!toggle ? run : state.selected.has(index) ? others : [...others, index]);
    if (reveal) chart.element.focus();
  }

  function step(by, extend) {
    const last = data.cells.length - 1;
    choose(state.selected.size ? clamp(state.head + by, 0, last) : by > 0 ? 0 : last, { extend });
  }

  function show(fresh) {
    data = fresh;
    chart.load(data.cells, data.cells.length > 1);
    const running = data.mode === "running";
    figure.hidden = !running && !data.cells.some((cell) => cell.tracks.length);
    status.hidden = !running;
    status.textContent = running ? duration(data.cells[0].seconds) : "";
    hint.dataset.pointer = `Drag to zoom${chart.selectable ? " · click a cell, Shift-click for several" : ""}`;
    hint.dataset.keys = `← → read · + − zoom · 0 reset${chart.selectable ? " · ↑ ↓ choose a cell, Shift for several" : ""}`;
    drawLegend();
    redraw();
    drawDetail();
    twinStyle.textContent = data.twin ? `.${CSS.escape(data.twin)} { display: none; }` : "";
  }

  listenToPointer(chart, { redraw, choose });
  listenToKeys(chart, { redraw, step, say: (text) => (spoken.textContent = text) });
  const releaseKeys = claimKeys(root);
  let width = 0;
  const resizing = new ResizeObserver(() => {
    if (data && width !== root.clientWidth) requestAnimationFrame(redraw);
    width = root.clientWidth;
  });
  resizing.observe(root);
  host.append(root);
  return { show, remove: () => (releaseKeys(), resizing.disconnect(), root.remove()) };
}

export default () => {
  const state = {};
  return {
    render({ model, el }) {
      const view = mount(el, state), update = () => view.show(JSON.parse(model.get("data")));
      model.on("change:data", update);
      update();
      return () => (model.off("change:data", update), view.remove());
    },
  };
};
