// The charts. Each draws into a box that the style sheet stretches, and keeps its labels outside it as HTML,
// so that text has one size on every screen.

import { html, svg } from "./dom.js";
import { clock, NONE } from "./format.js";

const HEIGHT = 100;
const box = (width, attributes, ...shapes) =>
  svg("svg", { viewBox: `0 0 ${width} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": "true", ...attributes }, shapes);

/** The next number from `value` up whose half is round too. */
export function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** A bar that is `share` full. With `warns`, its colour changes as it fills. */
export function meter(share, warns = false) {
  const tone = !warns || share < 0.85 ? "" : share < 1 ? "warn" : "bad";
  const width = share > 0 ? Math.max(1, Math.min(100, share * 100)) : 0;
  return box(100, { class: `meter ${tone}` }, svg("rect", { width, height: HEIGHT }));
}

export function sparkBars(values) {
  const top = Math.max(1, ...values);
  const bars = values.map((value, x) => {
    const height = Math.max(4, (value / top) * HEIGHT);
    return svg("rect", { class: value ? null : "zero", x: x + 0.15, y: HEIGHT - height, width: 0.7, height });
  });
  return box(values.length, { class: "spark" }, bars);
}

/** The stretches of minutes that have a value, each a list of [x, y]. A minute without one is a gap. */
function stretches(values, top) {
  const found = [];
  values.forEach((value, index) => {
    if (value == null) return;
    if (values[index - 1] == null) found.push([]);
    found.at(-1).push([index + 0.5, +(HEIGHT * (1 - value / top)).toFixed(2)]);
  });
  return found;
}

function line({ values, tone, filled }, top, picked) {
  const runs = stretches(values, top);
  const dots = runs.flatMap((run) => run.filter(([x]) => run.length === 1 || x === picked + 0.5));
  const area = (run) => `M${run[0][0]},${HEIGHT}L${run.join("L")}V${HEIGHT}Z`;
  return svg("g", { class: tone },
    filled && svg("path", { class: "area", d: runs.map(area).join("") }),
    svg("path", { class: "line", d: runs.map((run) => `M${run.join("L")}`).join("") }),
    svg("path", { class: "dots", d: dots.map((dot) => `M${dot}h0`).join("") }));
}

/**
 * Lines over the last hour. Each of `series` has a name, a tone, `values` by the minute and the `whole`
 * hour's value. The legend reads out the `picked` minute, or else the hour.
 */
export function hourChart({ id, label, minutes, series, top, format, picked }) {
  const when = picked == null ? "Last hour" : clock(minutes[picked].time);
  const reading = (each) => format(picked == null ? each.whole : each.values[picked]);
  const isEmpty = series.every((each) => each.whole == null);
  return [
    html("p.legend", {},
      html("span.when", {}, when),
      series.map((each) => html(`span.series.${each.tone}`, {}, each.name, " ", html("b", {}, reading(each))))),
    html("div.chart", {},
      html("div.y-axis", { "aria-hidden": "true" },
        [top, top / 2, 0].map((value) => html("span", {}, value ? format(value) : "0"))),
      html("div.plot", {
          "data-chart": id, tabindex: 0, role: "slider", "aria-label": `${label}, by the minute`,
          "aria-valuemin": 0, "aria-valuemax": minutes.length - 1, "aria-valuenow": picked ?? minutes.length - 1,
          "aria-valuetext": `${when}: ${series.map((each) => `${each.name} ${reading(each).replace(NONE, "none")}`).join(", ")}`,
        },
        box(minutes.length, {},
          svg("path", { class: "grid", d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0,${y}H${minutes.length}`).join("") }),
          svg("path", { class: "cursor", d: picked == null ? "" : `M${picked + 0.5},0V${HEIGHT}` }),
          series.toReversed().map((each) => line(each, top, picked ?? -1))),
        isEmpty && html("span.nothing", {}, "No replies in the last hour")),
      html("div.x-axis", { "aria-hidden": "true" },
        ["1 h ago", "30 min", "now"].map((text) => html("span", {}, text)))),
  ];
}
