// The search box and filters of the Requests page. Their values are the query of the URL fragment.

import { getJson } from "./api.js";
import { getConversationTitle } from "./conversation-detail.js";
import { createElement, updateChildren } from "./dom.js";

const SEARCH_DELAY_MS = 200;
const MAX_SEARCH_LENGTH = 200;
const MAX_OPTION_LENGTH = 60;
const OUTCOMES = [
  ["compressed", "Compressed"],
  ["unchanged", "Unchanged"],
  ["compaction", "Compaction"],
  ["miss", "Cache miss"],
  ["expand", "Expand"],
  ["failed", "Failed"],
];
const SELECT_LABELS = { project: "Project", conversation: "Conversation", tool: "Tool", outcome: "Outcome" };

export function createRequestFilters() {
  let searchTimer;
  const searchBox = createElement("input", {
    type: "search",
    maxlength: MAX_SEARCH_LENGTH,
    "aria-label": "Search",
    placeholder: "Search commands, paths, tools, models",
    oninput() {
      clearTimeout(searchTimer);
      searchTimer = setTimeout(() => node.isConnected && navigateToFilters(), SEARCH_DELAY_MS);
    },
  });
  const selects = Object.entries(SELECT_LABELS).map(([name, label]) => [
    name,
    createElement("select", { "aria-label": label, onchange: navigateToFilters }),
  ]);
  const controls = new Map([["q", searchBox], ...selects]);
  const node = createElement(".filters", { role: "search" }, [...controls.values()]);
  const options = { project: [], conversation: [], tool: [], outcome: OUTCOMES };
  let values = new URLSearchParams();
  let knownNames = new Set();
  let optionsGeneration;

  function navigateToFilters() {
    const entries = [...controls].map(([name, control]) => [name, control.value]);
    values = new URLSearchParams(entries.filter(([, value]) => value));
    location.replace(`#requests?${values}`);
  }

  /** Show the filters of `query` in the controls, and return them as a query string without unknown or empty ones. */
  function applyQuery(query) {
    const entries = [...controls.keys()].map((name) => [name, query.get(name)]);
    const newValues = new URLSearchParams(entries.filter(([, value]) => value));
    // An unchanged query must not overwrite what the user is typing.
    if (newValues.get("q") !== values.get("q")) searchBox.value = newValues.get("q") ?? "";
    values = newValues;
    updateSelects();
    return values.toString();
  }

  function updateSelects() {
    for (const [name, select] of selects) {
      const value = values.get(name) ?? "";
      const entries = new Map([["", `All ${name}s`], ...options[name]]);
      if (!entries.has(value)) entries.set(value, value);
      const renderOption = ([optionValue, text]) =>
        createElement("option", { value: optionValue }, text.slice(0, MAX_OPTION_LENGTH));
      updateChildren(select, [...entries].map(renderOption));
      if (select.value !== value) select.value = value;
    }
  }

  /** Fetch the options again if `records` have a new project, conversation or tool, or a purge changed `generation`. */
  async function refreshOptions(records, generation) {
    const names = records.flatMap((record) => [
      record.project,
      record.conversation,
      ...record.blocks.map((block) => block.tool),
    ]);
    if (generation === optionsGeneration && names.every((name) => knownNames.has(name))) return;
    const [{ projects, tools }, { conversations }] = await Promise.all([
      getJson("search/filters"),
      getJson("conversations"),
    ]);
    optionsGeneration = generation;
    knownNames = new Set([...knownNames, ...names]);
    options.project = projects.map((name) => [name, name]);
    options.tool = tools.map((name) => [name, name]);
    options.conversation = conversations
      .flatMap((conversation) => [conversation, ...conversation.subagents])
      .map((conversation) => [conversation.id, `${conversation.project}: ${getConversationTitle(conversation)}`]);
    updateSelects();
  }

  return { node, applyQuery, refreshOptions };
}
