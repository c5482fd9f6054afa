// The status page: it polls the gateway into `view`, draws that, and acts on what its reader does.

import { agentSettings, chosenAgent, copy, withKey } from "./agents.js";
import { ask, ROOT, secret } from "./client.js";
import { html, show } from "./dom.js";
import { duration, plural, utcDay } from "./format.js";
import { health, verdict } from "./health.js";
import { cacheHits, figures, firstTokens, losses } from "./hour.js";
import { DAYS, keys, requests, schedulers } from "./tables.js";

const POLL_MS = 2000;
const SLOW_POLL_MS = 6000; // for what takes the gateway longer to sum up
const TOAST_MS = 5000;

const element = (id) => document.getElementById(id);

// All that the page knows. It is replaced whole when the key changes, so no key sees another's data.
const emptyView = () => ({ expanded: new Set(), choice: {}, picked: null, summedAt: -Infinity });
let view = emptyView();
let pollTimer, toastTimer;

function draw() {
  const { status, failure, needsKey } = view;
  const state = !needsKey && (status || failure) && verdict(view);
  document.title = state && state[0] !== "good" ? `${state[1]} · Forebay` : "Forebay";
  show("health", state ? health(state) : null);
  element("sign-in").hidden = !needsKey;
  element("board").hidden = !status;
  element("board").classList.toggle("stale", Boolean(failure));
  const parts = {
    viewer, scope, about, figures, schedulers, requests,
    keys: view.usage && keys,
    losses: view.hour && losses,
    "first-token": view.hour && firstTokens,
    "cache-hits": view.hour && cacheHits,
    agents: view.agents && agentSettings,
  };
  for (const [id, part] of Object.entries(parts)) show(id, status && part ? part(view) : null);
}

function viewer({ status: { viewer: { name, admin, has_key } } }) {
  if (!has_key) return html("span.note", {}, "This gateway has no keys");
  return [
    html("bdi.name", {}, name),
    admin && html("span.role", {}, "admin"),
    html("button", { "data-sign-out": true }, "Sign out"),
  ];
}

function scope({ status }) {
  return !status.viewer.admin && "Requests, charts and use are your key’s alone. The schedulers’ load is everyone’s.";
}

function about({ status }) {
  return `Forebay ${status.version} · up for ${duration(status.time - status.started_at)}`;
}

async function load(into) {
  const status = await ask("status");
  const wanted = { live: "requests" };
  if (performance.now() - into.summedAt >= SLOW_POLL_MS) {
    wanted.hour = "status/hour";
    wanted.usage = `usage?since=${utcDay(status.time - (DAYS - 1) * 86400)}`;
    wanted.agents = `status/agents?url=${encodeURIComponent(ROOT.href.slice(0, -1))}`;
    into.summedAt = performance.now();
  }
  // A state file that fails or stalls takes only its own part with it, and `status` says why.
  const part = (path) => ask(path).catch((error) => (error.isDown || error.status === 503 ? null : Promise.reject(error)));
  const answers = await Promise.all(Object.values(wanted).map(part));
  Object.keys(wanted).forEach((name, index) => (into[name] = answers[index] ?? into[name]));
  into.live ??= { time: status.time, requests: [] };
  Object.assign(into, { status, failure: null });
}

async function poll() {
  const polled = view;
  clearTimeout(pollTimer);
  try {
    await load(polled);
  } catch (failure) {
    if (polled === view && failure.status === 401) return askForKey(secret.get() ? "The gateway does not accept this key." : "");
    Object.assign(polled, { failure, summedAt: -Infinity });
  }
  if (polled !== view) return;
  draw();
  clearTimeout(pollTimer);
  if (!document.hidden) pollTimer = setTimeout(poll, POLL_MS);
}

function askForKey(refusal) {
  clearTimeout(pollTimer);
  secret.forget();
  view = { ...emptyView(), needsKey: true };
  element("confirm").close();
  element("refusal").textContent = refusal;
  draw();
  element("secret").focus();
}

function toast(text) {
  element("toast").textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element("toast").textContent = ""), TOAST_MS);
}

function confirmed(question, consequence) {
  const dialog = element("confirm");
  show("question", question);
  show("consequence", consequence);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "stop"), { once: true }));
}

/** The button goes with the request, so the focus moves to the `heading` above it. */
async function stop(target, heading, question, consequence) {
  if (!(await confirmed(question, consequence))) return;
  element(heading).focus({ preventScroll: true });
  toast("Stopping…");
  try {
    toast(`Stopped ${plural((await ask("abort_request", target)).aborted, "request")}.`);
  } catch (error) {
    toast(error.status === 404 ? "It had already ended." : `Could not stop it: ${error.message}.`);
  }
  if (!view.needsKey) poll();
}

// Each button names its action in a `data-` attribute.
const ACTIONS = {
  signOut: () => askForKey(""),
  expand: ({ expand }) => {
    if (!view.expanded.delete(expand)) view.expanded.add(expand);
    draw();
  },
  copy: () =>
    copy(withKey(chosenAgent(view).settings)).then(() => toast("Copied."), (error) => toast(`Could not copy: ${error.message}`)),
  stopRequest: ({ stopRequest: id, owner }) =>
    stop({ id }, "requests-title", ["Stop this request of ", html("bdi", {}, owner), "?"], "Its agent ends the turn, and is told why."),
  stopKey: ({ stopKey: key }) =>
    stop({ key }, "keys-title", ["Stop all requests of ", html("bdi", {}, key), "?"],
      "The key can still send new ones. To keep it out, remove it from the key file, or set its tokens_per_day to 0."),
};

document.addEventListener("click", ({ target }) => {
  const data = target.closest("button")?.dataset ?? {};
  ACTIONS[Object.keys(ACTIONS).find((name) => name in data)]?.(data);
});

element("agents").addEventListener("change", ({ target }) => {
  view.choice[target.name] = target.value;
  draw();
});

element("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  secret.set(element("secret").value.trim());
  element("secret").value = element("refusal").textContent = "";
  view = emptyView();
  poll();
});

// The pointer or the arrow keys pick a minute, in both charts at once.
function pick(minute) {
  const picked = minute == null ? null : Math.max(0, Math.min(view.hour.minutes.length - 1, minute));
  if (picked === view.picked) return;
  view.picked = picked;
  show("first-token", firstTokens(view));
  show("cache-hits", cacheHits(view));
}

for (const type of ["pointermove", "pointerdown"]) {
  document.addEventListener(type, ({ target, clientX }) => {
    const box = target.closest?.("[data-chart]")?.getBoundingClientRect();
    pick(box ? Math.floor(((clientX - box.left) / box.width) * view.hour.minutes.length) : null);
  });
}
document.addEventListener("focusout", ({ target }) => target.dataset?.chart && view.hour && pick(null));
document.addEventListener("keydown", (event) => {
  if (!event.target.dataset?.chart) return;
  const at = view.picked ?? view.hour.minutes.length;
  const moves = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: Infinity, Escape: null };
  if (!(event.key in moves)) return;
  event.preventDefault();
  pick(moves[event.key]);
});

document.addEventListener("visibilitychange", () => document.hidden || view.needsKey || poll());
poll();
