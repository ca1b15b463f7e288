// The Requests page: the filters, the request list and the selected request. The URL fragment is #requests/ID?FILTERS.

import { findJson, getJson } from "./api.js";
import { renderMutedText, renderSignedValue } from "./components.js";
import { createElement, updateChildren } from "./dom.js";
import { formatCompact, formatPercent, formatTimestamp } from "./format.js";
import { createPagedList, renderLinkList } from "./paged-list.js";
import { getRequestTitle, hasSaving, loadRequestDetail } from "./request-detail.js";
import { createRequestFilters } from "./request-filters.js";

export function createRequestsPage() {
  const filters = createRequestFilters();
  const list = createPagedList(loadRequests, (record) => record.id);
  const detail = createElement(".rows.detail");
  const node = createElement(
    ".rows",
    createElement(".heading", createElement("h1", "Requests"), list.pagination),
    filters.node,
    createElement(".master", list.node, detail),
  );
  let stats;
  let filterQuery = "";
  let requestedId = null;
  let selectedId = null;
  let detailVersion = null;

  async function loadRequests(pageQuery) {
    const loadedQuery = filterQuery;
    const { generation } = stats;
    const { requests } = await getJson(`search?${pageQuery}&${loadedQuery}`);
    // New requests are added to the list, but never replace the displayed request.
    const loadedId = requestedId ?? selectedId;
    let selected = loadedId && (requests.find(({ id }) => id === loadedId) ?? (await findJson(`requests/${loadedId}`)));
    if (loadedQuery !== filterQuery || loadedId !== (requestedId ?? selectedId)) return;
    const records = list.acceptRows(requests);
    if (!selected && !requestedId)
      selected = (!filterQuery && records.find((record) => record.shortened)) || records[0];
    selectedId = selected?.id ?? null;
    const emptyMessage = filterQuery ? "No request matches." : "No request has come through yet.";
    updateChildren(
      list.node,
      records.length ? renderRequestList(records, selectedId, filterQuery) : renderMutedText(emptyMessage),
    );
    await Promise.all([updateDetail(selected, generation), filters.refreshOptions(records, generation)]);
  }

  async function updateDetail(record, generation) {
    if (!record) {
      detailVersion = null;
      const message = renderMutedText("There is no such request, or it is no longer kept.");
      return updateChildren(detail, requestedId && createElement("section.card", message));
    }
    const version = `${record.id} ${generation}`;
    if (version === detailVersion) return;
    list.node.querySelector("[aria-current=true]")?.scrollIntoView({ block: "nearest" });
    detail.replaceChildren(...(await loadRequestDetail(record, stats.today.remedies)));
    detailVersion = version;
  }

  function updatePage(liveState, [id], query) {
    if (liveState.stats.generation !== stats?.generation) detail.replaceChildren();
    stats = liveState.stats;
    requestedId = parseInt(id) || null;
    const newQuery = filters.applyQuery(query);
    if (newQuery !== filterQuery) {
      filterQuery = newQuery;
      selectedId = null;
      list.resetPage();
    }
    return list.reloadRows();
  }

  addEventListener("hashchange", () => node.isConnected || (selectedId = null));
  return { node, updatePage };
}

export function renderRequestList(records, selectedId, filterQuery = "") {
  const searchTerms = new URLSearchParams(filterQuery).get("q")?.toLowerCase().split(/\s+/) ?? [];
  const buildLink = (record) => ({
    id: record.id,
    href: `#requests/${record.id}${filterQuery && `?${filterQuery}`}`,
    children: renderRequestRow(record, searchTerms),
  });
  return renderLinkList(records.map(buildLink), selectedId);
}

function renderRequestRow(record, searchTerms) {
  const sizes = `${formatCompact(record.tokens_before)} → ${formatCompact(record.tokens_after)}`;
  return [
    createElement("span.name", getRequestTitle(record)),
    createElement(
      "b.number",
      hasSaving(record) && renderSignedValue(record.saved_pct, formatPercent(record.saved_pct)),
    ),
    createElement("span.quiet.name", [formatTimestamp(record.at), record.project].join(" · ")),
    createElement("span.quiet.number", hasSaving(record) && sizes),
    renderBlockLabel(record.blocks ?? [], searchTerms),
    createElement("span.badges", renderBadges(record)),
  ];
}

/** Return the command or path of the first block that contains one of `searchTerms`, or else of the first block. */
function renderBlockLabel(blocks, searchTerms) {
  if (!blocks.length) return null;
  const isMatch = ({ label }) => searchTerms.some((term) => term && label.toLowerCase().includes(term));
  const { tool, label } = blocks.find(isMatch) ?? blocks[0];
  return createElement(
    "span.quiet.name.subject",
    { title: label },
    blocks.length > 1 && `(1 of ${blocks.length}) `,
    `${tool || "Prompt"} `,
    createElement("code", label),
  );
}

function renderBadges(record) {
  return [
    record.status >= 400 &&
      createElement("span.badge.bad", record.binding_error ? "binding error" : `error ${record.status}`),
    record.compaction && createElement("span.badge.info", "compaction"),
    record.miss && createElement("span.badge.warn", "cache miss"),
    record.shortened > 0 && createElement("span.badge", `${record.shortened} rewritten`),
    record.expands > 0 && createElement("span.badge.warn", "expand"),
  ];
}
