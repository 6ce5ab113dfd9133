// A collapsible list of the stored audio of an alert or an hour. The Review page's code plays it.

import { createElement, renderLazily } from "./dom.js";
import { renderExcerpts } from "./review-excerpts.js";
import { setViewState } from "./view-state.js";

// `key` identifies the open list in the view state.
export function renderExcerptSection({ state, signal }, key, sensorId, from, to, timeZone) {
  const isOpen = state.get("audio") === key;
  return createElement(
    "div",
    { class: "excerpt-section" },
    createElement(
      "button",
      { "aria-expanded": String(isOpen), onclick: () => setViewState({ audio: isOpen ? null : key }) },
      isOpen ? "Hide audio" : "Show audio",
    ),
    isOpen && renderLazily(`${key} ${from}`, [], () => renderExcerpts(sensorId, from, to, timeZone, signal)),
  );
}
