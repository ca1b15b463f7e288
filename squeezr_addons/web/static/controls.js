// Controls for the proxy's runtime overrides: the mode and the boolean flags.

import { postJson } from "./api.js";
import { renderButtonGroup } from "./components.js";
import { createElement } from "./dom.js";

const MODES = [
  ["lossless", "Lossless", "Only rewrites from which the model can read everything; no compaction"],
  ["soft", "Soft", "Normal, with high thresholds"],
  ["normal", "Normal", "Also removes noise, samples long output that is not file content, and compacts old history"],
  ["aggressive", "Aggressive", "Also samples smaller output; a very large read may become an outline"],
  ["critical", "Critical", "The lowest thresholds; file content may not stay exact"],
];

export async function updateConfig(values) {
  const config = await postJson("config", values);
  if (config) dispatchEvent(new CustomEvent("config", { detail: config }));
}

export const renderModeSelector = (config) =>
  renderButtonGroup("Mode", MODES, config.mode, (mode) => updateConfig({ mode }));
export const getModeDescription = (config) => MODES.find(([mode]) => mode === config.mode)[2];

export const renderToggle = (config, name, label) =>
  renderSwitch(name, label, config[name], () => updateConfig({ [name]: !config[name] }));

/** Return a switch. `key` identifies what it controls, and keeps the focus on it across updates. */
export function renderSwitch(key, label, isOn, onToggle) {
  const attributes = { role: "switch", "aria-checked": isOn, "data-key": key, onclick: onToggle };
  return createElement("button.switch", attributes, createElement("i"), createElement("span", label));
}
