// What the dashboard draws with: elements, figures in words, and plots of traffic.

/** @typedef {Node | string | null | undefined | false} Child */

/**
 * An element, such as `el("p.notice.bad", "text")`. Strings become text nodes, so nothing is ever read as markup.
 * @param {string} name a tag and its classes
 * @param {Child[]} children
 */
export function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flatMap((child) => child || []));
  return element;
}

/** @param {string} id */
export const $ = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Fills an element. If nothing has changed, the reader keeps selection and focus.
 * @param {string} id @param {Node[]} nodes
 */
export function fill(id, ...nodes) {
  const old = $(id).childNodes;
  const isSame = old.length === nodes.length && nodes.every((node, index) => node.isEqualNode(old[index]));
  if (!isSame) $(id).replaceChildren(...nodes);
}

const TONES = Object.entries({
  blue: ["primary"],
  teal: ["backup"],
  good: ["protected", "running", "committed"],
  warn: ["degraded", "catching up", "connecting", "reconnecting", "rejected", "skipped", "parked"],
  bad: ["halted", "unavailable", "unreachable", "stopped", "quarantined", "dead lettered", "offender", "failed"],
});

/** @param {string} name */
export const words = (name) => name.replace(/[_-]/g, " ");

/** The class that colours a health, role, state or outcome. @param {string} name */
export const tone = (name) => TONES.find(([, names]) => names.includes(words(name)))?.[0] ?? "plain";

/** @param {string} name */
export const badge = (name) => el(`span.badge.${tone(name)}`, words(name));

/** Small print, of those facts that are there. @param {unknown[]} all */
export const facts = (...all) => el("small", all.filter(Boolean).join(" · "));

/** @param {string} name @param {string} text @param {() => void} onclick */
export const button = (name, text, onclick) => Object.assign(el(name, text), { onclick });

/** @param {string} name @param {Node[]} items @param {string} otherwise */
export const list = (name, items, otherwise) => (items.length ? el(name, ...items) : el("p.empty", otherwise));

/** @param {string} tag @param {Record<string, string | number>} attributes */
function shape(tag, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.textContent = text;
  return element;
}

/** @param {string[]} heads @param {Child[][]} rows */
export function table(heads, rows, name = "table.stacks") {
  const head = el("thead", el("tr", ...heads.map((text) => el("th", text))));
  return el(name, head, el("tbody", ...rows.map((cells) => el("tr", ...cells.map((cell) => el("td", cell))))));
}

/** @param {number} share from 0 to 1 @param {string} tone */
export function bar(share, tone) {
  const filled = el("div");
  filled.style.width = `${100 * share}%`;
  return el(`div.bar.${tone}`, filled);
}

// Figures in words

const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const TEXT_MAX = 2000;

/** @param {number | null} number */
export const count = (number) => number?.toLocaleString("en", { maximumFractionDigits: 0 }) ?? "–";

/** @param {number} number */
export const short = (number) => SHORT.format(number);

/** @param {number} ms */
export const duration = (ms) => (ms < 1000 ? `${short(ms)} ms` : `${short(ms / 1000)} s`);

/** The date and time in UTC, as the log and SQL have them. @param {string | null | undefined} time */
export const utc = (time) => (time ? `${new Date(time).toISOString().slice(0, 19).replace("T", " ")} UTC` : "");

/** Any value as text of a bounded length. @param {unknown} value */
export function clip(value) {
  const text = typeof value === "string" ? value : JSON.stringify(value ?? null, null, 1).replace(/\n */g, " ");
  const excess = text.length - TEXT_MAX;
  return excess > 0 ? `${text.slice(0, TEXT_MAX)}… and ${count(excess)} more characters` : text;
}

// Traffic

/**
 * @typedef {{bounds_ms: number[], counts: number[]}} Histogram
 * @typedef {object} Reading What a status says of traffic: totals, whose differences are plotted.
 * @property {string | null} primary
 * @property {number | null} term
 * @property {{name: string, pid: number | null}[]} nodes
 * @property {Record<string, number> | null} counters
 * @property {Histogram | null} commit_latency
 *
 * @typedef {"committed" | "others" | "p50" | "p99"} Measure
 * @typedef {{time: number, newTerm?: number} & Partial<Record<Measure, number>>} Sample
 */

/** A plot spans the first of these that holds all samples, in seconds. */
const SPANS = [60, 120, 240, 600];
const SPAN_MAX = Math.max(...SPANS);

/**
 * The value below which `share` of a histogram lies, taking each bucket as evenly filled.
 * The last bucket has no upper bound, so its lower one stands in.
 * @param {number[]} bounds @param {number[]} counts @param {number} share
 */
function percentile(bounds, counts, share) {
  let rank = share * counts.reduce((sum, each) => sum + each, 0);
  for (const [index, inBucket] of counts.entries()) {
    const lower = bounds[index - 1] ?? 0;
    if (inBucket > 0 && rank <= inBucket) return lower + (((bounds[index] ?? lower) - lower) * rank) / inBucket;
    rank -= inBucket;
  }
  return undefined;
}

/** @param {Reading} before @param {Reading} after @param {number} seconds */
function rates({ counters: before }, { counters: after }, seconds) {
  if (!before || !after) return {};
  const gains = Object.keys(after).map((outcome) => after[outcome] - (before[outcome] ?? 0));
  // Totals step back when they come from a node that is behind.
  if (gains.some((gain) => gain < 0)) return {};
  const [all, committed] = [gains.reduce((sum, gain) => sum + gain, 0), after.committed - before.committed];
  return { committed: committed / seconds, others: (all - committed) / seconds };
}

/** @param {Reading} before @param {Reading} after */
function latencies(before, after) {
  const [was, is] = [before, after].map(({ nodes, primary }) => nodes.find((node) => node.name === primary));
  const [old, now] = [before.commit_latency, after.commit_latency];
  // Each process counts for itself.
  if (!old || !now || was?.name !== is?.name || was?.pid !== is?.pid) return {};
  const counts = now.counts.map((total, index) => total - old.counts[index]);
  return { p50: percentile(now.bounds_ms, counts, 0.5), p99: percentile(now.bounds_ms, counts, 0.99) };
}

/** The last minutes' rates and latencies. */
export class Traffic {
  /** @type {Sample[]} */
  samples = [];
  /** @type {Reading | null} */
  #last = null;
  /** @type {number | null} */
  #term = null;

  /** @param {Reading | null} reading null, if there was no answer @param {number} time in seconds */
  add(reading, time) {
    const [last, seconds] = [this.#last, time - (this.samples.at(-1)?.time ?? time)];
    /** @type {Sample} */
    const sample = { time, ...(last && reading && { ...rates(last, reading, seconds), ...latencies(last, reading) }) };
    if (this.#term && reading?.term && reading.term !== this.#term) sample.newTerm = reading.term;
    this.samples = [...this.samples.filter((old) => time - old.time < SPAN_MAX), sample];
    this.#last = reading;
    this.#term = reading?.term ?? this.#term;
  }
}

// Plots

/** @typedef {(values: number[]) => {ticks: number[], place: (value: number) => number}} Scale From 0 to 1. */

/** From zero, in round steps. @type {Scale} */
export function linear(values) {
  const most = Math.max(4, ...values);
  const unit = 10 ** Math.floor(Math.log10(most / 4));
  const step = unit * ([1, 2, 5].find((factor) => 5 * factor * unit >= most) ?? 10);
  const steps = Math.ceil(most / step);
  return { ticks: Array.from({ length: steps + 1 }, (_, n) => n * step), place: (value) => value / step / steps };
}

/** In powers of ten, so that one slow second does not flatten the rest. @type {Scale} */
export function logarithmic(values) {
  const powers = (values.length ? values : [0.1, 10]).map(Math.log10);
  const low = Math.floor(Math.min(...powers));
  const steps = Math.max(2, Math.ceil(Math.max(...powers)) - low);
  const ticks = Array.from({ length: steps + 1 }, (_, n) => 10 ** (low + n));
  return { ticks, place: (value) => (Math.log10(value) - low) / steps };
}

/** @param {number} seconds */
const ago = (seconds) => (seconds === 0 ? "now" : seconds % 60 ? `−${seconds} s` : `−${seconds / 60} min`);

const MARGIN = { top: 18, right: 14, bottom: 22, left: 50 };

/**
 * @typedef {{measure: Measure, label: string, tone: string, filled?: boolean}} Series
 * @typedef {{series: Series[], scale: Scale, format: (value: number) => string}} Look
 */

/** Lines over time. The figures above them are the latest, or those under the pointer. */
export class Plot {
  #legend = el("dl");
  #svg = shape("svg", { role: "img" });
  /** @type {number | null} */
  #pointer = null;

  /** @param {HTMLElement} parent @param {Traffic} traffic @param {Look} look */
  constructor(parent, traffic, look) {
    this.traffic = traffic;
    this.look = look;
    this.#svg.ariaLabel = `${look.series.map(({ label }) => label).join(" and ")} over the last minutes`;
    this.#svg.onpointermove = this.#svg.onpointerleave = (event) => {
      this.#pointer = event.type === "pointermove" ? event.clientX - this.#svg.getBoundingClientRect().x : null;
      this.draw();
    };
    parent.append(this.#legend, this.#svg);
    new ResizeObserver(() => this.draw()).observe(this.#svg);
  }

  draw() {
    const [{ samples }, { series, scale, format }, pointer] = [this.traffic, this.look, this.#pointer];
    const { width, height } = this.#svg.getBoundingClientRect();
    const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
    const now = samples.at(-1)?.time ?? 0;
    const span = SPANS.find((seconds) => seconds >= now - (samples[0]?.time ?? 0)) ?? SPAN_MAX;
    const { ticks, place } = scale(samples.flatMap((sample) => series.flatMap((one) => sample[one.measure] ?? [])));
    const x = (/** @type {number} */ time) => right - ((now - time) / span) * (right - left);
    const y = (/** @type {number} */ value) => bottom - place(value) * (bottom - top);
    const upright = (/** @type {number} */ time) => shape("path", { class: "mark", d: `M${x(time)},${top}V${bottom}` });

    const shapes = ticks.flatMap((tick) => [
      shape("path", { class: "grid", d: `M${left},${Math.round(y(tick)) + 0.5}H${right}` }),
      shape("text", { x: left - 8, y: y(tick) + 4, "text-anchor": "end" }, format(tick)),
    ]);
    for (let back = 0; back <= span; back += span / (span === SPAN_MAX ? 5 : 4)) {
      shapes.push(shape("text", { x: x(now - back), y: height - 4, "text-anchor": "middle" }, ago(back)));
    }
    for (const { time, newTerm } of samples.filter((sample) => sample.newTerm)) {
      shapes.push(upright(time), shape("text", { x: x(time), y: top - 6, "text-anchor": "end" }, `term ${newTerm}`));
    }

    const chosen = pointer === null ? samples.at(-1) : (samples.findLast((s) => x(s.time) <= pointer) ?? samples[0]);
    if (chosen && pointer !== null) shapes.push(upright(chosen.time));
    for (const { measure, tone, filled } of series.toReversed()) {
      for (const run of runs(samples, measure)) {
        const [[start, first]] = run;
        const line = `M${run.map(([time, value]) => `${x(time)},${y(value)}`).join("L")}`;
        if (filled) shapes.push(shape("path", { class: `area ${tone}`, d: `${line}V${bottom}H${x(start)}Z` }));
        if (run.length > 1) shapes.push(shape("path", { class: `line ${tone}`, d: line }));
        else shapes.push(shape("circle", { class: tone, cx: x(start), cy: y(first), r: 3.5 }));
      }
      if (chosen?.[measure] === undefined) continue;
      shapes.push(shape("circle", { class: tone, cx: x(chosen.time), cy: y(chosen[measure]), r: 4.5 }));
    }
    this.#svg.replaceChildren(...shapes);

    const figures = series.map(({ measure, label, tone }) => {
      const value = chosen?.[measure];
      return el(`div.${tone}`, el("dt", label), el("dd", value === undefined ? "–" : format(value)));
    });
    this.#legend.replaceChildren(...figures);
  }
}

/** The unbroken stretches of a measure, as times and values. @param {Sample[]} samples @param {Measure} measure */
function runs(samples, measure) {
  /** @type {[number, number][][]} */
  const found = [[]];
  for (const { time, [measure]: value } of samples) {
    if (value === undefined) found.push([]);
    else found.at(-1)?.push([time, value]);
  }
  return found.filter((run) => run.length > 0);
}
