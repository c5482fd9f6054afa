// The row of figures, and the three cards about the last hour.

import { hourChart, meter, roundUp } from "./charts.js";
import { html } from "./dom.js";
import { compact, duration, latency, percent, plural, sum } from "./format.js";
import { isQueued, isRunning } from "./tables.js";

const CAUSES = {
  system: "The system text changed",
  tools: "The tools changed",
  message: "An earlier message changed",
  settings: "A setting changed",
  reply: "A reply came back changed",
};

const hitShare = (period) => (period.prompt_tokens ? period.cached_tokens / period.prompt_tokens : null);

export function figures({ live, hour }) {
  const queued = live.requests.filter(isQueued);
  const running = live.requests.filter(isRunning);
  const longest = (requests) => duration(live.time - requests[0].time);
  const total = hour?.total ?? {};
  const figure = (name, value, detail) =>
    html("div.card", {}, html("dt", {}, name), html("dd.value", {}, value), html("dd.note", {}, detail));
  return [
    figure("Running", running.length, running.length ? `the longest for ${longest(running)}` : "nothing now"),
    figure("Queued", queued.length, queued.length ? `the longest for ${longest(queued)}` : "nobody waits"),
    figure("First token", latency(total.first_token_median_ms),
      total.requests ? "the last hour’s median" : "none in the last hour"),
    figure("Cache hits", percent(hitShare(total)),
      total.prompt_tokens ? `of ${compact(total.prompt_tokens)} prompt tokens` : "none in the last hour"),
  ];
}

export function firstTokens({ hour: { minutes, total }, picked }) {
  const series = [["Median", "first_token_median_ms", "first"], ["95%", "first_token_p95_ms", "second"]].map(
    ([name, field, tone]) => ({ name, tone, whole: total[field], values: minutes.map((minute) => minute[field]) }));
  const top = roundUp(Math.max(...series[1].values) || 1000);
  return hourChart({ id: "first-token", label: "Time to first token", minutes, series, top, format: latency, picked });
}

export function cacheHits({ hour: { minutes, total }, picked }) {
  const series = [{ name: "From cache", tone: "first", filled: true, whole: hitShare(total), values: minutes.map(hitShare) }];
  return hourChart({ id: "cache-hits", label: "Cache hits", minutes, series, top: 1, format: percent, picked });
}

export function losses({ status, hour: { lost_prefixes: lost } }) {
  const unseen = status.models.filter((model) => !model.explains_losses).map((model) => model.name);
  const tokens = sum(lost, (loss) => loss.tokens);
  return [
    html("p.legend", {}, html("span.when", {}, "Last hour"), html("span", {}, "Tokens read again ", html("b", {}, compact(tokens)))),
    unseen.length > 0 && html("p.note.unseen", {}, `Not tracked for ${unseen.join(", ")}, whose conversations are not resumed.`),
    lost.length === 0
      ? unseen.length < status.models.length && html("p.empty", {}, "No conversation was seen to change what it had sent.")
      : html("ul.losses", {}, lost.map((loss) =>
          html("li", {},
            html("span", {}, CAUSES[loss.cause] ?? loss.cause),
            html("span.amount", {}, html("b", {}, compact(loss.tokens)), html("span.note", {}, ` in ${plural(loss.prompts, "turn")}`)),
            meter(loss.tokens / tokens)))),
  ];
}
