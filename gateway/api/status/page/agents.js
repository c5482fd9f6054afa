// The settings to paste into each agent, as `forebay connect` prints them.

import { secret } from "./client.js";
import { html } from "./dom.js";

const TITLES = { claude: "Claude Code", codex: "Codex" };
const PLACEHOLDER = "YOUR_KEY"; // the key itself never appears on the screen

// Only a key that needs no quoting in a shell, in TOML or in JSON can simply take the placeholder's place.
const isPlain = (key) => /^[\w@%+=:,./-]+$/.test(key ?? "");
export const withKey = (settings) => (isPlain(secret.get()) ? settings.replaceAll(PLACEHOLDER, secret.get()) : settings);

function aboutKey({ settings, name }) {
  if (!settings.includes(PLACEHOLDER)) return null;
  return isPlain(secret.get())
    ? `\nCopy puts your key in place of ${PLACEHOLDER}.`
    : `\nPut your key in place of ${PLACEHOLDER}, or let \`forebay connect ${name}\` quote it for you.`;
}

const withCode = (text) => text.split("`").map((part, index) => (index % 2 ? html("code", {}, part) : part));

export function chosenAgent({ agents, choice }) {
  const ofModel = agents.filter((agent) => agent.model === choice.model);
  const candidates = ofModel.length ? ofModel : agents;
  return candidates.find((agent) => agent.name === choice.agent) ?? candidates[0];
}

export function agentSettings(view) {
  const agent = chosenAgent(view);
  const distinct = (field) => [...new Set(view.agents.map((each) => each[field]))];
  const models = distinct("model");
  return [
    html("div.toolbar", {},
      html("div.tabs", { role: "radiogroup", "aria-label": "Agent" }, distinct("name").map((name) =>
        html("label", {}, html("input", { type: "radio", name: "agent", value: name, checked: name === agent.name }), TITLES[name] ?? name))),
      models.length > 1 && html("select", { name: "model", "aria-label": "Model" }, models.map((name) =>
        html("option", { value: name, selected: name === agent.model }, name))),
      html("button.primary", { "data-copy": true }, "Copy")),
    html("p.note.advice", {}, withCode(agent.advice + (aboutKey(agent) ?? ""))),
    html("pre", { tabindex: 0, role: "region", "aria-label": "Settings" }, agent.settings),
  ];
}

export async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page on plain HTTP, other than localhost, has only the older way.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  if (!document.execCommand("copy")) {
    document.removeEventListener("copy", fill);
    throw new Error("the browser did not allow it");
  }
}
