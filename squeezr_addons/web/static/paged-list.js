// The list pane of the Requests and Conversations pages: pagination by cursor, and keyboard navigation.

import { READ_ONLY_MESSAGE } from "./api.js";
import { renderMutedText } from "./components.js";
import { createElement, renderInlineCode, showToast, updateChildren } from "./dom.js";

const PAGE_SIZE = 50;

/**
 * Return a list pane and its pagination buttons.
 * `loadRows(pageQuery)` fetches the rows, passes them through `acceptRows`, and renders the result into `node`.
 */
export function createPagedList(loadRows, getCursor) {
  const node = createElement("section.card.list");
  const pagination = createElement(".choice");
  let cursors = [];
  let loadedCursors = [];
  let displayedCursor;
  let olderCursor = null;
  let isLoading = false;
  let isReloadPending = false;

  /** Load the current page. Calls during a load are merged into one more load, so a slow response is never lost. */
  async function reloadRows() {
    isReloadPending = true;
    if (isLoading) return;
    isLoading = true;
    while (isReloadPending) {
      isReloadPending = false;
      loadedCursors = cursors;
      // The extra row shows whether there is an older page.
      const query = new URLSearchParams({ limit: PAGE_SIZE + 1 });
      if (cursors.length) query.set("before", cursors.at(-1));
      await loadRows(query).catch(showLoadError);
    }
    isLoading = false;
  }

  function showLoadError({ message }) {
    if (message === READ_ONLY_MESSAGE) updateChildren(node, renderMutedText(renderInlineCode(message)));
    else showToast(message);
  }

  /** Update the buttons and the scroll position for `rows`, and return the rows that belong to the page. */
  function acceptRows(rows) {
    const newerCursors = loadedCursors;
    if (!rows.length && newerCursors.length) selectPage([]);
    olderCursor = rows.length > PAGE_SIZE ? getCursor(rows[PAGE_SIZE - 1]) : null;
    if (displayedCursor !== newerCursors.at(-1)) node.scrollTop = 0;
    displayedCursor = newerCursors.at(-1);
    updateChildren(
      pagination,
      renderPageButton("Newer", () => cursors.length > 0 && cursors.slice(0, -1)),
      renderPageButton("Older", () => olderCursor !== null && [...cursors, olderCursor]),
    );
    return rows.slice(0, PAGE_SIZE);
  }

  /** Return a button that selects the page of `getCursors()`, and is disabled while that is false. */
  function renderPageButton(label, getCursors) {
    const handleClick = () => getCursors() && selectPage(getCursors());
    return createElement("button", { "aria-disabled": !getCursors(), "data-key": label, onclick: handleClick }, label);
  }

  function selectPage(newCursors) {
    cursors = newCursors;
    olderCursor = null;
    reloadRows();
  }

  function resetPage() {
    cursors = [];
    node.scrollTop = 0;
  }

  return { node, pagination, acceptRows, reloadRows, resetPage };
}

/** Return a list of `links`, which are {id, href, children}. One is a tab stop; the arrow keys reach the others. */
export function renderLinkList(links, selectedId) {
  const tabStop = links.find((link) => link.id === selectedId) ?? links[0];
  const renderLink = (link) => {
    const attributes = {
      href: link.href,
      tabindex: link === tabStop ? 0 : -1,
      "data-key": `row ${link.id}`,
      "aria-current": link.id === selectedId,
    };
    return createElement("li", createElement("a", attributes, link.children));
  };
  return createElement("ul.links", { onkeydown: handleArrowKey }, links.map(renderLink));
}

function handleArrowKey(event) {
  const siblingProperty = { ArrowUp: "previousSibling", ArrowDown: "nextSibling" }[event.key];
  if (!siblingProperty) return;
  event.preventDefault();
  event.target.closest("li")[siblingProperty]?.firstChild.focus();
}
