// The line at the top: whether all is well, and if not, why.

import { html } from "./dom.js";
import { clock, plural, sum } from "./format.js";

/** The worst thing that is true, as [tone, headline, explanation]. */
export function verdict({ status, failure }) {
  if (failure?.isDown) {
    const stale = status ? ` What you see is from ${clock(status.time, "medium")}.` : "";
    return ["bad", "The gateway is down", `It does not answer; this page keeps trying.${stale}`];
  }
  if (failure) return ["bad", "The gateway refused this page", failure.message];
  if (status.draining) return ["warn", "Shutting down", "Running requests may finish."];

  const isReady = (scheduler) => scheduler.state === "ready";
  const names = (models) => models.map((model) => model.name).join(", ");
  const unserved = status.models.filter((model) => !model.schedulers.some(isReady));
  if (unserved.length) return ["bad", "Not ready", `No scheduler is ready for ${names(unserved)}.`];
  if (status.problems.length) return ["warn", "Degraded", `The gateway ${status.problems.join(", and ")}.`];

  const all = status.models.flatMap((model) => model.schedulers);
  const ready = all.filter(isReady).length;
  const count = `${ready} of ${plural(all.length, "scheduler")} ${ready === 1 ? "is" : "are"} ready.`;
  const full = status.models.filter((model) => model.is_full);
  if (full.length) return ["warn", "Overloaded", `The queue is full for ${names(full)}, so some requests are refused. ${count}`];
  const waiting = sum(all, (scheduler) => scheduler.cache_waiting_requests ?? 0);
  if (waiting) return ["warn", "Taking turns", `The cache cannot hold every conversation: ${plural(waiting, "request")} waiting for room. ${count}`];
  return ready < all.length ? ["warn", "Degraded", count] : ["good", "Healthy", count];
}

export function health([tone, headline, explanation]) {
  return html(`p.verdict.${tone}`, {}, html("strong", {}, headline), " ", html("span", {}, explanation));
}
