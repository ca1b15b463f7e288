// DOM helpers. Every node is created here, and strings become only text nodes, never markup.

/** Return a new element: `createElement("td.number", {title: "..."}, ...children)`. The attributes are optional. */
export function createElement(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(node.style, value);
    else if (value !== undefined) node.setAttribute(name, value);
  }
  node.append(...flattenChildren(children));
  return node;
}

/** Replace the children of `node` if they have changed. Focus stays on the element with the same `data-key`. */
export function updateChildren(node, ...children) {
  const newChildren = flattenChildren(children);
  const isUnchanged = (child, index) => child instanceof Node && child.isEqualNode(node.childNodes[index]);
  if (newChildren.length === node.childNodes.length && newChildren.every(isUnchanged)) return;
  const focusedKey = node.contains(document.activeElement) && document.activeElement.dataset.key;
  node.replaceChildren(...newChildren);
  if (focusedKey) node.querySelector(`[data-key="${CSS.escape(focusedKey)}"]`)?.focus({ preventScroll: true });
}

/** Return `text` as a list of children in which each span between backticks is a <code> element. */
export const renderInlineCode = (text) =>
  text.split("`").map((part, index) => (index % 2 ? createElement("code", part) : part));

let toastTimer;

export function showToast(message) {
  const node = document.getElementById("toast");
  node.replaceChildren(...renderInlineCode(message));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => node.replaceChildren(), 6000);
}

function flattenChildren(children) {
  return children.flat(Infinity).filter((child) => child instanceof Node || (child && typeof child === "string"));
}
