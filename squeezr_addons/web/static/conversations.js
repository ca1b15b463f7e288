// The Conversations page: the conversation list and the selected conversation. The URL fragment is #conversations/ID.

import { findJson, getJson } from "./api.js";
import { renderMutedText, renderSignedValue } from "./components.js";
import { createConversationDetail, getConversationTitle } from "./conversation-detail.js";
import { createElement, updateChildren } from "./dom.js";
import { formatNetUsd, formatPlural, formatTimestamp, formatTotalUsd, formatUsd } from "./format.js";
import { createPagedList, renderLinkList } from "./paged-list.js";

export function createConversationsPage() {
  const list = createPagedList(loadConversations, (conversation) => conversation.last_request);
  const detail = createConversationDetail(list.reloadRows);
  const node = createElement(
    ".rows",
    createElement(".heading", createElement("h1", "Conversations"), list.pagination),
    createElement(".master", list.node, detail.node),
  );
  let requestedId;
  let generation;
  let displayed = null;

  async function loadConversations(pageQuery) {
    const { conversations } = await getJson(`conversations?${pageQuery}`);
    const rows = list.acceptRows(conversations);
    // New conversations are added to the list, but never replace the displayed one.
    const selectedId = requestedId || displayed?.id || rows[0]?.id;
    displayed = selectedId ? await loadConversation(selectedId, rows) : null;
    if (!displayed && !requestedId && rows.length) displayed = await loadConversation(rows[0].id, rows);
    updateChildren(
      list.node,
      rows.length
        ? renderLinkList(rows.map(buildConversationLink), displayed?.id)
        : renderMutedText("No conversation has come through yet."),
    );
    if (displayed) detail.showConversation(displayed);
    else detail.showMessage(requestedId && "There is no such conversation, or it is no longer kept.");
  }

  /** Return the conversation `id` with its calls, or null. Calls are fetched again only if they may have changed. */
  async function loadConversation(id, rows) {
    const row = rows.flatMap((parent) => [parent, ...parent.subagents]).find((member) => member.id === id);
    const isCurrent = displayed?.id === id && displayed.generation === generation;
    if (isCurrent && row?.last_request === displayed.last_request) return { ...displayed, ...row };
    const fetchedGeneration = generation;
    const conversation = await findJson(`conversations/${encodeURIComponent(id)}`);
    return conversation && { ...conversation, generation: fetchedGeneration };
  }

  return {
    node,
    updatePage({ stats }, [id]) {
      if (stats.generation !== generation) detail.showMessage();
      requestedId = id;
      generation = stats.generation;
      return list.reloadRows();
    },
  };
}

function buildConversationLink(conversation) {
  const totals = conversation.totals_with_subagents;
  const title = getConversationTitle(conversation);
  const badges = [
    [totals.compactions, "compaction"],
    [conversation.subagents.length, "subagent"],
  ].map(([count, noun]) => count > 0 && createElement("span.badge.info", formatPlural(count, noun)));
  const saving = totals.net_usd < 0 ? `${formatUsd(-totals.net_usd)} lost` : `${formatNetUsd(totals)} saved`;
  const cost = formatTotalUsd(totals.cost_usd, totals);
  return {
    id: conversation.id,
    href: `#conversations/${conversation.id}`,
    children: [
      createElement("span.name", { title }, title),
      createElement("b.number", { title: totals.subscription_calls ? "API-equivalent cost" : "Cost" }, cost),
      createElement("span.quiet.name", `${conversation.project} · ${formatTimestamp(conversation.last_at)}`),
      createElement("span.quiet.number", renderSignedValue(totals.net_usd, saving)),
      createElement(
        "span.badges",
        badges,
        totals.subscription_calls > 0 && createElement("span.badge.plain", "API-equivalent"),
      ),
    ],
  };
}
