// The tables of schedulers, live requests and keys. On a narrow screen each row becomes a small card.

import { meter, sparkBars } from "./charts.js";
import { html } from "./dom.js";
import { compact, duration, exact, NONE, percent, plural, sum, utcDay } from "./format.js";

export const DAYS = 30;
const FIRST_ROWS = 10;

// A request's `state`. One that is missing here is shown under its own name, as queued.
const STATES = {
  generating: { text: "Generating", tone: "good", queued: false },
  prefill: { text: "Prefill", tone: "busy", queued: false },
  waiting: { text: "No token yet", tone: "busy", queued: false },
  queued: { text: "Queued", tone: "warn", queued: true },
  cache: { text: "Waits for cache", tone: "warn", queued: true },
};
const SCHEDULER_TONES = { ready: "good", draining: "warn" };

const stateOf = (request) => STATES[request.state] ?? { ...STATES.queued, text: request.state };
export const isQueued = (request) => stateOf(request).queued;
export const isRunning = (request) => !isQueued(request);

const pill = (tone, text) => html(`span.pill.${tone}`, {}, text);
const name = (text) => html("bdi.name", { title: text }, text);
const detail = (...text) => html("span.detail", {}, text);
const tokens = (count) => html("span", { title: exact(count) }, compact(count));
const stopButton = (text, label, target) => html("button.danger", { "aria-label": label, ...target }, text);

/** A column has a `title`, a `cell` made from a row, and perhaps a `style`. The first one heads its row. */
function table(columns, rows, idOf) {
  const cell = (row, { title, style, cell: content }, index) =>
    html(index ? "td" : "th", { class: style, scope: !index && "row", "data-title": title }, content(row));
  return html("table", {},
    html("thead", {}, html("tr", {}, columns.map(({ title, style }) => html("th", { class: style, scope: "col" }, html("span", {}, title))))),
    html("tbody", {}, rows.map((row) => html("tr", { "data-id": idOf(row) }, columns.map((column, index) => cell(row, column, index))))));
}

/** A long table shows the first of each of its `groups` of rows, until its reader asks for the rest. */
function shortened(id, expanded, columns, groups, idOf) {
  const isOpen = expanded.has(id);
  const rows = groups.flat();
  const first = groups.flatMap((group) => group.slice(0, FIRST_ROWS));
  return [
    table(columns, isOpen ? rows : first, idOf),
    rows.length > first.length &&
      html("button.more", { "data-expand": id, "aria-expanded": `${isOpen}` }, isOpen ? "Show fewer" : `Show all ${exact(rows.length)}`),
  ];
}

function gauge(used, capacity, warns) {
  if (used == null || !capacity) return NONE;
  return [html("span.reading", {}, tokens(used), html("span.note", {}, ` of ${compact(capacity)}`)), meter(used / capacity, warns)];
}

export function schedulers({ status: { models } }) {
  const rows = models.flatMap((model) => model.schedulers.map((scheduler) => ({ ...scheduler, model: model.name })));
  return table([
    { title: "Scheduler", cell: (row) => [name(row.address), detail(html("bdi", {}, row.model), row.engine && ` on ${row.engine}`)] },
    { title: "State", style: "state", cell: (row) => [pill(SCHEDULER_TONES[row.state] ?? "bad", row.state), row.problem ? detail(row.problem) : null] },
    { title: "Running", style: "gauge", cell: (row) => gauge(row.running_requests, row.max_running_requests, false) },
    { title: "Queued", style: "gauge", cell: (row) => gauge(row.queued_requests, row.max_queued_requests, true) },
    { title: "Cache in use", style: "gauge", cell: (row) => gauge(row.cache_used_tokens, row.cache_capacity_tokens, false) },
  ], rows, (row) => `${row.model} ${row.address}`);
}

export function requests({ live, status, expanded }) {
  if (live.requests.length === 0) {
    return html("p.empty", {}, status.viewer.admin ? "Nothing is running or queued." : "You have nothing running or queued.");
  }
  const cached = (row) => row.completion_tokens > 0 && detail(`${percent(row.cached_tokens / row.prompt_tokens)} cached`);
  return shortened("requests", expanded, [
    { title: "Key", cell: (row) => [name(row.key), detail(row.route)] },
    { title: "State", style: "state", cell: (row) => pill(stateOf(row).tone, stateOf(row).text) },
    { title: "Model", style: "minor", cell: (row) => [name(row.model), detail(row.scheduler ?? NONE)] },
    { title: "Elapsed", style: "number", cell: (row) => duration(live.time - row.time) },
    { title: "Prompt", style: "number", cell: (row) => [tokens(row.prompt_tokens), cached(row)] },
    { title: "Reply", style: "number", cell: (row) => (row.completion_tokens ? tokens(row.completion_tokens) : NONE) },
    { title: "Action", style: "action", cell: (row) => stopButton("Stop", `Stop this request of ${row.key}`, { "data-stop-request": row.id, "data-owner": row.key }) },
  ], [live.requests.filter(isRunning), live.requests.filter(isQueued)], (row) => row.id);
}

/** One row for each key that has use, a quota or a live request. The busiest today comes first. */
function keyRows({ usage, live }) {
  const days = Array.from({ length: DAYS }, (_, index) => utcDay(live.time - (DAYS - 1 - index) * 86400));
  const used = Map.groupBy(usage.usage, (row) => row.key);
  const running = Map.groupBy(live.requests, (request) => request.key);
  const quotas = new Map(Object.entries(usage.tokens_per_day));
  const rows = [...new Set([...used.keys(), ...running.keys(), ...quotas.keys()])].map((key) => {
    const byDay = Map.groupBy(used.get(key) ?? [], (row) => row.day);
    const total = (day, field) => sum(byDay.get(day) ?? [], (row) => row[field]);
    const today = (field) => total(days.at(-1), field);
    const daily = days.map((day) => total(day, "charged_tokens"));
    return { key, today, daily, live: running.get(key) ?? [], quota: quotas.get(key) };
  });
  return rows.sort((a, b) => b.daily.at(-1) - a.daily.at(-1) || a.key.localeCompare(b.key));
}

function activity(live) {
  const queued = live.filter(isQueued).length;
  const parts = [[live.length - queued, "running"], [queued, "queued"]].filter(([count]) => count);
  return parts.map((part) => part.join(" ")).join(", ") || "idle";
}

function charged({ daily, quota }) {
  const today = daily.at(-1);
  if (quota == null) return html("span.reading", {}, tokens(today), html("span.note", {}, ", no quota"));
  return [
    html("span.reading", {}, tokens(today), html("span.note", {}, ` of ${compact(quota)}`), today >= quota && html("span.spent", {}, "used up")),
    meter(quota ? today / quota : 1, true),
  ];
}

export function keys(view) {
  const rows = keyRows(view);
  if (rows.length === 0) return html("p.empty", {}, `No use in the last ${DAYS} days.`);
  const hits = ({ today }) => percent(today("prompt_tokens") ? today("cached_tokens") / today("prompt_tokens") : null);
  return [
    html("p.note", {}, "Tokens are uncached prompt tokens plus reply tokens. A day ends at midnight UTC, in ",
      duration(86400 - (view.live.time % 86400)), "."),
    shortened("keys", view.expanded, [
      { title: "Key", cell: (row) => [name(row.key), detail(activity(row.live))] },
      { title: "Tokens today", style: "gauge wide", cell: charged },
      { title: "Requests", style: "number", cell: (row) => exact(row.today("requests")) },
      { title: "Cache hits", style: "number", cell: hits },
      { title: `${DAYS} days`, style: "number trend", cell: (row) => [sparkBars(row.daily), tokens(sum(row.daily, Number))] },
      { title: "Action", style: "action corner", cell: (row) => row.live.length > 0 &&
          stopButton("Stop all", `Stop all: ${plural(row.live.length, "request")} of ${row.key}`, { "data-stop-key": row.key }) },
    ], [rows], (row) => row.key),
  ];
}
