// Updates the DOM in place, so that a refresh keeps focus, text selection, scroll positions and input.

const handlersByElement = new WeakMap();
const lazyRenderers = new WeakMap();
const renderedDependencies = new WeakMap();
// These attributes only set a control's default, so a change must also be applied to the property.
const CONTROL_ATTRIBUTES = ["value", "selected", "checked"];

const dispatchToHandler = (event) => handlersByElement.get(event.currentTarget)[event.type]?.(event);

// `handlers` maps event types to functions. They move to the patched element, so use `event.currentTarget`.
export function setEventHandlers(element, handlers) {
  handlersByElement.set(element, handlers);
  for (const type of Object.keys(handlers)) element.addEventListener(type, dispatchToHandler);
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// Like setChildren, but reuses the existing nodes. Siblings match by `data-key` or `id`, or else by order.
export function updateChildren(element, ...children) {
  patchChildren(element, setChildren(document.createDocumentFragment(), children));
  for (const container of element.querySelectorAll("[data-lazy]")) {
    const { dependencies, render } = lazyRenderers.get(container);
    const previous = renderedDependencies.get(container);
    if (previous?.length === dependencies.length && previous.every((value, i) => value === dependencies[i]))
      continue;
    renderedDependencies.set(container, dependencies);
    const content = render(container);
    if (content) updateChildren(container, content);
  }
}

// Returns a container for `updateChildren`, which calls `render(container)` only if `dependencies` changed.
// The container is then in the document, so its width is known. `render` returns its content, or fills it.
export function renderLazily(key, dependencies, render) {
  const container = document.createElement("div");
  Object.assign(container.dataset, { key, lazy: "" });
  lazyRenderers.set(container, { dependencies, render });
  return container;
}

function patchChildren(element, template) {
  const candidates = Map.groupBy(element.childNodes, getNodeKey);
  const pairs = [...template.childNodes].map((node) => [candidates.get(getNodeKey(node))?.shift(), node]);
  for (const node of [...candidates.values()].flat()) node.remove();
  const nodes = pairs.map(([existing, node]) => (existing ? patchNode(existing, node) : node));
  if (nodes.every((node, index) => node === element.childNodes[index])) return;
  // Moving a node resets its focus and selection, so the other nodes are moved around that one.
  const anchorIndex = nodes.findIndex((node) => node.contains(document.activeElement) || isSelected(node));
  let nextNode = null;
  for (const [index, node] of [...nodes.entries()].reverse()) {
    const isInPosition = node.parentNode === element && node.nextSibling === nextNode;
    if (index !== anchorIndex && !isInPosition) element.insertBefore(node, nextNode);
    nextNode = node;
  }
}

function patchNode(node, template) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== template.data && !isSelected(node)) node.data = template.data;
    return node;
  }
  for (const name of new Set([...node.getAttributeNames(), ...template.getAttributeNames()])) {
    const value = template.getAttribute(name);
    if (node.getAttribute(name) === value) continue;
    if (value == null) node.removeAttribute(name);
    // The content security policy forbids setting the style attribute, but not the style object.
    else if (name === "style") node.style.cssText = value;
    else node.setAttribute(name, value);
    if (CONTROL_ATTRIBUTES.includes(name) && node[name] !== template[name]) node[name] = template[name];
  }
  if (handlersByElement.has(node) || handlersByElement.has(template))
    setEventHandlers(node, handlersByElement.get(template) ?? {});
  if (lazyRenderers.has(template)) lazyRenderers.set(node, lazyRenderers.get(template));
  else patchChildren(node, template);
  return node;
}

const getNodeKey = (node) =>
  `${node.nodeName} ${node.dataset?.key ?? (node.id || node.getAttribute?.("class")?.split(" ")[0])}`;

// Uses the Range, because Selection.containsNode forces a layout.
function isSelected(node) {
  const range = getSelection().rangeCount ? getSelection().getRangeAt(0) : null;
  return Boolean(range && !range.collapsed && range.intersectsNode(node));
}
