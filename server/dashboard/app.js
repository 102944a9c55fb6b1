// The dashboard. What the cluster says is users' text, so it reaches the page only as text nodes.

import { $, badge, bar, button, clip, count, el, facts, fill, list, table, tone, utc, words } from "./charts.js";
import { Plot, Traffic, duration, linear, logarithmic, short } from "./charts.js";

/**
 * @typedef {import("./charts.js").Child} Child
 * @typedef {Record<string, any>} Line A line of an answer about the log, or a held input.
 * @typedef {{name: string, role: string, url: string, pid: number | null, last_txn: number | null,
 *   safe_to_stop: boolean, version: number | null}} Member
 * @typedef {{consumer: string, channel: string, seq: number, lag: number, holds_log: boolean}} Consumer
 * @typedef {{name: string, type: string, role: string, state: string, lag: number | null, messages: number,
 *   errors: number, last_error: string | null}} Connector
 * @typedef {Omit<import("./charts.js").Reading, "nodes"> & {app: string, health: string, last_txn: number | null,
 *   nodes: Member[], problems: string[], consumers: Consumer[], connectors: Connector[],
 *   stopped_partitions: Line[], stopped_sources: Line[], offenders: Line[]}} Status
 */

const [POLL_MS, HELD_PAUSE_MS, STATUS_PATIENCE_MS, PATIENCE_MS] = [1000, 3000, 4000, 35_000];
const [ROWS_MAX, CHARACTERS_MAX] = [200, 16e6];

/** @type {Record<string, string>} */
const MEANINGS = {
  protected: "Commits go to two disks, and a backup is ready to take over.",
  degraded: "The primary commits, but with one copy or with nobody ready to take over.",
  halted: "Every engine has stopped on a failure. Nothing is lost.",
  unavailable: "No node can lead, so inputs wait.",
};

const field = (/** @type {string} */ id) => /** @type {HTMLInputElement} */ ($(id));
const dialog = (/** @type {string} */ id) => /** @type {HTMLDialogElement} */ ($(id));
const explain = (/** @type {unknown} */ error) => clip(error instanceof Error ? error.message : error);
const complaint = (/** @type {unknown} */ error) => el("p.notice.bad", explain(error));

// Requests

/** Asks the node. For want of a token it fails, and asks for one. @param {string} path @param {RequestInit} options */
async function request(path, options = {}) {
  const token = sessionStorage.getItem("token");
  const headers = new Headers(token ? { Authorization: `Bearer ${token}` } : {});
  const signal = options.signal ?? AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(path, { ...options, signal, headers, cache: "no-store" });
  if (response.ok) return response;
  if (response.status === 401 && token === sessionStorage.getItem("token")) {
    $("refused").hidden = !token;
    dialog("sign-in").showModal();
  }
  const { error = `status ${response.status}` } = await response.json().catch(() => ({}));
  throw new Error(response.status === 403 ? `Not allowed: ${error}` : error);
}

/** Keeps the digits of a 64-bit number. @param {string} _ @param {unknown} value @param {{source: string}} [text] */
const exact = (_, value, text) => (Number.isInteger(value) && !Number.isSafeInteger(value) && text?.source) || value;

/** Reads JSON lines, and hangs up once it has enough. @param {Response} response @param {number} most */
async function readLines(response, most) {
  const [reader, decoder] = [/** @type {ReadableStream} */ (response.body).getReader(), new TextDecoder()];
  let [text, ends, isCut, isBroken] = ["", 0, false, false];
  try {
    for (let chunk; !isCut && !(chunk = await reader.read()).done;) {
      const piece = decoder.decode(chunk.value, { stream: true });
      text += piece;
      ends += piece.split("\n").length - 1;
      isCut = ends > most || text.length > CHARACTERS_MAX;
    }
    await reader.cancel();
  } catch {
    isBroken = true;
  }
  /** @type {Line[]} */
  const lines = text.split("\n").flatMap((line) => {
    try {
      return JSON.parse(line, exact);
    } catch {
      return []; // It is empty, or was cut short.
    }
  });
  // A row of `SELECT error` looks the same as an error, but does not break the response off.
  const hasError = isBroken && Object.keys(lines.at(-1) ?? {}).join() === "error";
  const error = hasError
    ? lines.pop()?.error
    : isBroken && "The answer was broken off. Ask with twinlog log to see why.";
  const isNote = (/** @type {Line} */ line) => Object.keys(line).join() === "note";
  return { lines: lines.filter((line) => !isNote(line)), notes: lines.filter(isNote), error, isCut };
}

// The cluster

/** @param {Member} node */
function member({ name, role, url, last_txn, safe_to_stop, version }) {
  const safety = safe_to_stop ? el("p.safety.good", "✓ Safe to stop") : el("p.safety.warn", "✕ Not safe to stop");
  return el(
    `li.${tone(role)}`,
    el("div.heading", el("strong", name), badge(role)),
    el("p", role === "witness" ? "Only votes" : last_txn ? `Transaction ${count(last_txn)}` : "No transaction known"),
    facts(url.replace(/^\w+:\/\//, ""), version !== null && `version ${version}`),
    role === "unreachable" ? el("p.safety", "No answer") : safety,
  );
}

/** A problem, with its commands set off. @param {string} text */
function problem(text) {
  const parts = text.split(/`([a-z]+(?: [^`]*)?)`/);
  return el("li.notice.warn", ...parts.map((part, index) => (index % 2 ? el("code", part) : part)));
}

/** @param {Consumer} consumer @param {number} _ @param {Consumer[]} all */
function consumer({ consumer: name, channel, seq, lag, holds_log }, _, all) {
  const title = el("span", el("strong", name), " ", facts(channel, `at ${count(seq)}`));
  return el(
    "li",
    el("div.heading", title, el("strong", count(lag))),
    bar(lag / Math.max(1000, ...all.map((other) => other.lag)), holds_log ? "warn" : "blue"),
    holds_log && el("p.safety.warn", "Holds the log beyond its retention"),
  );
}

/** @param {Connector} connector */
function connector({ name, type, role, state, lag, messages, errors, last_error }) {
  return el(
    "li",
    el("div.heading", el("span", el("strong", name), " ", facts(`${type} ${role}`)), badge(state)),
    facts(`messages ${count(messages)}`, lag !== null && `lag ${count(lag)}`, `errors ${count(errors)}`),
    last_error && el(state === "running" ? "small" : "small.error", `Last error: ${clip(last_error)}`),
  );
}

/** @param {Status} status */
function showStatus({ app, health, term, last_txn, counters, nodes, problems, consumers, connectors }) {
  document.title = `${health} · ${app} · twinlog`;
  $("cluster").className = `card live ${tone(health)}`;
  fill("app", new Text(app));
  fill("health", new Text(health));
  fill("meaning", new Text(MEANINGS[health]));
  fill("nodes", ...nodes.map(member));
  fill("problems", ...problems.map(problem));
  const outcomes = Object.entries(counters ?? {}).filter(([outcome, total]) => total > 0 || outcome === "committed");
  const totals = Object.entries({ term, last_transaction: last_txn, ...Object.fromEntries(outcomes) });
  fill("totals", ...totals.map(([name, total]) => el("div", el("dt", words(name)), el("dd", count(total)))));
  const none = (/** @type {string} */ what) => (counters ? `There are no ${what}.` : "No data node answers.");
  const byLag = consumers.toSorted((one, other) => other.lag - one.lag);
  fill("consumers", list("ul.list", byLag.map(consumer), none("durable consumers")));
  fill("connectors", list("ul.list", connectors.map(connector), none("connectors")));
}

/**
 * A panel that is costly to load. It is loaded when its key changes, one request at a time, and again if that failed.
 * @param {string} id @param {number} pauseMs @param {() => Promise<Node>} load
 */
function panel(id, pauseMs, load) {
  let [shownKey, wantedKey, readyAt, turn] = ["", "", 0, Promise.resolve()];
  let content = /** @type {Node} */ (new Text());
  async function reload() {
    [shownKey, readyAt] = [wantedKey, Infinity];
    try {
      content = await load();
      fill(id, content);
    } catch (error) {
      shownKey = "";
      fill(id, complaint(`This could not be updated: ${explain(error)}`), content);
    }
    readyAt = performance.now() + pauseMs;
  }
  const refresh = () => (turn = turn.then(reload));
  /** @param {unknown[]} key */
  function follow(...key) {
    wantedKey = JSON.stringify(key);
    if (wantedKey !== shownKey && performance.now() >= readyAt) refresh();
  }
  return { refresh, follow };
}

/** The newest term that has been listed with its time, which comes only with its first commit. */
let datedTerm = 0;

const terms = panel("terms", POLL_MS, async () => {
  const { lines, error } = await readLines(await request("/v1/log/terms"), Infinity);
  if (error) throw error;
  datedTerm = lines.findLast((line) => line.time)?.term ?? 0;
  const items = lines
    .slice(-ROWS_MAX)
    .reverse()
    .map(({ term, first_txn, time }, index) => {
      const what = el("strong", first_txn === 1 ? "Cluster formed" : "Failover or handover");
      const detail = facts(`term ${term}`, `from transaction ${count(first_txn)}`);
      return el(index ? "li.plain" : "li.blue", el("div.heading", what, facts(utc(time) || "no commit")), detail);
    });
  if (lines.length > ROWS_MAX) items.push(el("li", facts(`and ${count(lines.length - ROWS_MAX)} earlier terms`)));
  return list("ol.timeline", items, "No node has led yet.");
});

// Held inputs

const held = panel("held", HELD_PAUSE_MS, async () => {
  /** @type {{total: number, inputs: Line[]}} */
  const { total, inputs } = await (await request("/v1/held")).json();
  $("held-count").textContent = total > inputs.length ? `the newest ${inputs.length} of ${count(total)}` : count(total);
  const rows = inputs.map(({ id, type, reason, partition, error, attempt, node, action, payload }) => [
    el("div", link(id), facts(type, partition && `partition ${partition}`)),
    badge(reason),
    error ? el("div", el("span.error", clip(error)), facts(`attempt ${attempt} on ${node}`, action)) : "Waits its turn",
    el("pre", clip(payload)),
    ["quarantined", "dead_lettered"].includes(reason) && button("button", "Redrive", () => offerRedrive(id)),
  ]);
  return rows.length ? table(["Input", "Held as", "Error", "Payload", ""], rows) : el("p.empty", "No input is held.");
});

/** @param {string} id */
function offerRedrive(id) {
  [$("redrive-id").textContent, field("why").value] = [id, ""];
  $("redrive-form").onsubmit = () => void redrive(id, field("why").value.trim());
  dialog("redrive").showModal();
}

/** @param {string} id @param {string} why */
async function redrive(id, why) {
  fill("redriven", el("p.notice", `Redriving ${id}…`));
  try {
    const path = `/v1/held/${encodeURIComponent(id)}/redrive?why=${encodeURIComponent(why)}`;
    const { outcome, txn, reply, reason } = await (await request(path, { method: "POST" })).json();
    const [where, detail] = [txn ? ` in transaction ${txn}` : "", reason ?? reply];
    const said = `Redrove ${id}: ${words(outcome)}${where}. `;
    fill("redriven", el(`p.notice.${tone(outcome)}`, said, detail && el("code", clip(detail))));
  } catch (error) {
    fill("redriven", complaint(`The redrive of ${id} has no outcome. ${explain(error)}`));
  }
  held.refresh();
}

// Search

/** Text that searches for itself. @param {string | number} question */
function link(question) {
  return button("button.link", String(question), () => {
    field("question").value = String(question);
    search().then(() => $("search").scrollIntoView({ behavior: "smooth" }));
  });
}

/** The rows for a transaction, an event of a trace or a change of a row. @param {Line} line @returns {Child[][]} */
function entries(line) {
  /** @param {Line} input @param {string} what @param {unknown[]} details */
  const row = (input, what, ...details) => [
    line.txn && el("div", link(line.txn), facts(utc(line.time), line.in_doubt && "in doubt")),
    input.source && el("div", link(`${input.source}:${input.seq}`), facts(input.type)),
    badge(what),
    el("div", ...details.filter(Boolean).map((detail) => el("pre", clip(detail)))),
  ];
  const sent = (/** @type {Line} */ { channel, seq, type, message }) =>
    `send ${channel}:${seq} ${type} ${clip(message)}`;
  const written = (/** @type {Line} */ { table: name, key, value }) =>
    value === null ? `delete ${name} ${clip(key)}` : `write ${name} ${clip(key)} = ${clip(value)}`;
  const outcome = (/** @type {Line} */ of) =>
    row(of, of.outcome, of.message, of.reason, of.writes.map(written).join("\n"), of.outputs.map(sent).join("\n"));
  const failure = (/** @type {Line} */ of) =>
    row(of, "failed", of.payload, `attempt ${of.attempt} on ${of.node} (${of.action}): ${of.error}`);

  if (line.inputs) {
    const some = (/** @type {any[]} */ items) => items.slice(0, ROWS_MAX + 1);
    const rows = [
      ...some(line.notes).map((note) => row({}, "note", note)),
      ...some(line.failures).map(failure),
      ...some(line.reports).map((report) => row({}, "report", sent(report))),
      ...some(line.inputs).map(outcome),
    ];
    return rows.length ? rows : [row({}, "no inputs")];
  }
  if (line.event === "outcome") return [outcome(line)];
  if (line.event === "failure") return [failure(line)];
  if (line.event === "report") return [row({}, "report", line.outputs.map(sent).join("\n"))];
  if (line.timer) return [row(line, "timer", `${line.timer} ${clip(line.key)}, due ${line.due}`, line.fate)];
  if (line.event) return [row({}, line.event, line.note)];
  const cause = line.message && `by ${clip(line.message)}`;
  return [row(line, line.value === null ? "deleted" : "written", line.value, cause)];
}

/** The request that answers a question. @param {string} question */
function pathOf(question) {
  if (/^(select|with)\b(?![:.-])/i.test(question)) return `query?sql=${encodeURIComponent(question)}`;
  if (/^(\d+|\d+(\.\.|-)\d*|\.\.\d+)$/.test(question)) return `show/${question}`;
  // A source's name may have spaces, so a key that ends like an input needs quotes: `orders "eu:7"`.
  if (/:\d+$/.test(question)) return `trace/${encodeURIComponent(question)}`;
  const [, name, key] = question.match(/^(\S+)\s+(.+)$/) ?? [];
  if (key) return `history/${encodeURIComponent(name)}/${encodeURIComponent(key.replace(/^"(.*)"$/, "$1"))}`;
  throw new Error("Give SOURCE:SEQ, a transaction or a range, TABLE KEY, or a SELECT.");
}

let searching = new AbortController();

async function search() {
  searching.abort();
  const { signal } = (searching = new AbortController());
  fill("remarks", el("p.notice", "Searching…"));
  fill("findings");
  try {
    const path = pathOf(field("question").value.trim());
    const { lines, notes, error, isCut } = await readLines(await request(`/v1/log/${path}`, { signal }), ROWS_MAX);
    signal.throwIfAborted();
    const isSql = path.startsWith("query");
    const heads = isSql ? Object.keys(lines[0] ?? {}) : ["Transaction", "Input", "What", "Detail"];
    const rows = [];
    for (const line of lines) {
      if (rows.length > ROWS_MAX) break;
      rows.push(...(isSql ? [heads.map((head) => el("code", clip(line[head])))] : entries(line)));
    }
    const shown = rows.slice(0, ROWS_MAX);
    const remarks = notes.map(({ note }) => el("p.notice.blue", clip(note)));
    if (error) remarks.push(complaint(error));
    if (isCut || rows.length > ROWS_MAX) {
      const cut = shown.length ? `Only the first ${shown.length} rows are shown` : "That is too large to show here";
      remarks.push(el("p.notice.warn", `${cut}. Ask for less, or use `, el("code", "twinlog log"), "."));
    }
    fill("remarks", ...remarks);
    if (shown.length) fill("findings", table(heads, shown, isSql ? "table" : "table.stacks"));
    else if (!remarks.length) fill("remarks", el("p.notice", "Nothing was found."));
  } catch (error) {
    if (!signal.aborted) fill("remarks", complaint(error));
  }
}

// Polling

const traffic = new Traffic();
const plots = [
  new Plot($("throughput"), traffic, {
    series: [
      { measure: "committed", label: "committed", tone: "blue", filled: true },
      { measure: "others", label: "other outcomes", tone: "warn" },
    ],
    scale: linear,
    format: short,
  }),
  new Plot($("latency"), traffic, {
    series: [
      { measure: "p50", label: "p50", tone: "teal" },
      { measure: "p99", label: "p99", tone: "blue" },
    ],
    scale: logarithmic,
    format: duration,
  }),
];

/** @type {{at: Date, nodes: Member[]} | undefined} */
let lastHeard;

/** Says that the view is stale, and where else to look. @param {unknown} error */
function showStale(error) {
  const others = (lastHeard?.nodes ?? []).filter(({ url }) => /^https?:/.test(url) && url !== location.origin);
  const since = lastHeard ? `This view is stale: it is from ${lastHeard.at.toLocaleTimeString()}. ` : "";
  const links = others.map(({ name, url }) => Object.assign(el("a", `Try ${name}`), { href: url }));
  document.title = "stale · twinlog";
  fill("stale", el("span", `${since}The node gives no status (${explain(error)}).`, ...links));
}

async function poll() {
  /** @type {Status | undefined} */
  const status = await request("/v1/status", { signal: AbortSignal.timeout(STATUS_PATIENCE_MS) })
    .then((response) => response.json())
    .catch(showStale);
  traffic.add(status ?? null, performance.now() / 1000);
  plots.forEach((plot) => plot.draw());
  document.body.classList.toggle("stale", !status);
  $("stale").hidden = Boolean(status) || dialog("sign-in").open;
  $("sign-out").hidden = !sessionStorage.getItem("token");
  Object.assign($("pulse"), { textContent: status ? "live" : "stale", className: `badge ${status ? "good" : "bad"}` });
  if (!status) return;

  lastHeard = { at: new Date(), nodes: status.nodes };
  showStatus(status);
  const { quarantined, dead_lettered, refused, parked } = status.counters ?? {};
  const stops = [status.stopped_partitions, status.stopped_sources, status.offenders];
  held.follow(quarantined, dead_lettered, refused, parked, stops);
  terms.follow(status.term, status.term !== datedTerm && status.last_txn);
}

$("search").onsubmit = (event) => {
  event.preventDefault();
  search();
};
$("held-refresh").onclick = held.refresh;
$("redrive-cancel").onclick = () => dialog("redrive").close();
$("sign-in").onsubmit = () => {
  sessionStorage.setItem("token", field("token").value.trim());
  field("token").value = "";
};
$("sign-out").onclick = () => {
  sessionStorage.removeItem("token");
  location.reload();
};

for (;;) {
  if (!dialog("sign-in").open) await poll().catch(reportError);
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
