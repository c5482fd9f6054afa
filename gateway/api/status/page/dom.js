// Building elements, and updating the page in place. Strings only ever become text nodes and attribute
// values, so nothing that a user named can become markup.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child !== false && child != null);

/** `name` is a tag with its classes, as in "td.number". */
export function html(name, attributes = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  return build(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

export function svg(tag, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Give the element with this id these children. What has not changed keeps its focus and its selection. */
export function show(id, ...children) {
  patchChildren(document.getElementById(id), html("div", {}, children));
}

// A row with a `data-id` is only ever patched into the same row, so a button never changes its target.
const identity = (node) => `${node.nodeName} ${node.dataset?.id ?? ""}`;

function patchChildren(parent, model) {
  const old = [...parent.childNodes];
  const pairs = [...model.childNodes].map((wanted) => {
    const at = old.findIndex((node) => identity(node) === identity(wanted));
    return [at < 0 ? wanted : old.splice(at, 1)[0], wanted];
  });
  for (const node of old) node.remove();
  pairs.forEach(([node, wanted], index) => {
    if (node !== wanted) patch(node, wanted);
    if (parent.childNodes[index] === node) return;
    const focused = node.contains(document.activeElement) && document.activeElement;
    parent.insertBefore(node, parent.childNodes[index] ?? null);
    if (focused) focused.focus({ preventScroll: true });
  });
}

function patch(node, model) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  patchChildren(node, model);
}
