// Element factories and shared components. Strings become text nodes only, which prevents XSS.

import { setChildren, setEventHandlers } from "./patch.js";

export { renderLazily, setChildren, updateChildren } from "./patch.js";

function initializeElement(element, attributes, children) {
  const handlers = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) handlers[name.slice(2)] = value;
    else if (name === "style") Object.entries(value).forEach((pair) => element.style.setProperty(...pair));
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  if (Object.keys(handlers).length) setEventHandlers(element, handlers);
  return setChildren(element, children);
}

export const createElement = (tag, attributes = {}, ...children) =>
  initializeElement(document.createElement(tag), attributes, children);

export const createSvgElement = (tag, attributes = {}, ...children) =>
  initializeElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const renderCard = (title, controls, ...body) =>
  createElement(
    "section",
    { class: "card" },
    createElement("div", { class: "card-head" }, createElement("h2", {}, title), controls),
    body,
  );

// The `id` identifies the card across refreshes.
export const renderSection = (id, ...cardArguments) => Object.assign(renderCard(...cardArguments), { id });

export const renderControls = (...controls) => createElement("span", { class: "controls" }, controls);

export const renderNote = (...text) => createElement("p", { class: "note" }, text);

export const renderEmptyState = (title, ...description) =>
  createElement(
    "div",
    { class: "empty" },
    createElement("strong", {}, title),
    createElement("p", {}, description),
  );

export const renderBadge = (text, className = "") =>
  createElement("span", { class: `badge ${className}` }, text);

export const renderStat = (label, value, detail) =>
  createElement(
    "div",
    { class: "stat" },
    createElement("span", {}, label),
    createElement("strong", {}, value),
    createElement("small", {}, detail),
  );

export const renderStats = (...stats) => createElement("div", { class: "stats" }, stats);

export const renderBar = (fraction, color, markerFraction) =>
  createElement(
    "span",
    { class: "bar" },
    createElement("i", { style: { width: `${100 * fraction}%`, background: color } }),
    markerFraction != null && createElement("b", { style: { left: `${100 * markerFraction}%` } }),
  );

// `options` is a list of [value, text] pairs.
export const renderSelect = (label, options, selectedValue, onSelect) =>
  createElement(
    "select",
    { "aria-label": label, "data-key": label, onchange: (event) => onSelect(event.currentTarget.value) },
    options.map(([value, text]) =>
      createElement("option", { value, "data-key": value, selected: value === selectedValue }, text),
    ),
  );

// Uses aria-disabled, because a button loses focus when it becomes disabled.
export const renderButton = (text, onclick, { label, isDisabled, isPressed } = {}) =>
  createElement(
    "button",
    {
      "aria-label": label,
      "aria-disabled": isDisabled && "true",
      "aria-pressed": isPressed?.toString(),
      onclick: isDisabled ? null : onclick,
    },
    text,
  );

export const renderButtonGroup = (...buttons) => createElement("span", { class: "group" }, buttons);

// `pageIndex` starts at 0.
export const renderPager = (noun, pageIndex, hasNextPage, onSelectPage) =>
  (pageIndex > 0 || hasNextPage) &&
  createElement(
    "div",
    { class: "pager" },
    renderButton("‹", () => onSelectPage(pageIndex - 1), {
      label: `Previous ${noun}`,
      isDisabled: !pageIndex,
    }),
    `Page ${pageIndex + 1}`,
    renderButton("›", () => onSelectPage(pageIndex + 1), { label: `Next ${noun}`, isDisabled: !hasNextPage }),
  );

// `rows` is a list of { key, cells }. On a narrow screen, the style sheet shows `data-label` by each cell.
export const renderTable = (className, headings, rows) =>
  createElement(
    "table",
    { class: className },
    createElement(
      "thead",
      {},
      createElement(
        "tr",
        {},
        headings.map((heading) => createElement("th", { scope: "col" }, heading)),
      ),
    ),
    createElement(
      "tbody",
      {},
      rows.map(({ key, cells }) =>
        createElement(
          "tr",
          { "data-key": key },
          cells.map((cell, index) => createElement("td", { "data-label": headings[index] }, cell)),
        ),
      ),
    ),
  );
