// Runs a page that is a function of the view state and of polled API queries.

import { getApiUrl, sendRequest } from "./api.js";
import { createElement, renderEmptyState, updateChildren } from "./dom.js";
import { isOutageError, showStatus } from "./status.js";
import { getPath, getViewState, onViewStateChange } from "./view-state.js";

const POLL_INTERVAL_MS = 2000;
// Large responses are polled less often, to limit the daemon's CPU load.
const MAX_POLLED_BYTES_PER_MS = 100;
// A browser sends `click` shortly after `pointerup`.
const CLICK_DELAY_MS = 100;

// Calls `renderPage({ state, query, status, site, signal })` whenever the view state or a response changes.
//
// `query(name, path, parameters, intervalMs)` returns { data, error, isLoading }, and polls for as long as
// each render repeats it. New parameters abort the previous request of that `name`, so the last request
// wins. Until its response arrives, `isLoading` is true and `data` is the previous response.
export function runPage(main, signal, renderPage) {
  const [queries, pagePath] = [new Map(), getPath()];
  let [isPointerDown, isRenderPending] = [false, false];

  function render() {
    if (signal.aborted || getPath() !== pagePath) return;
    isRenderPending = false;
    const unusedNames = new Set(queries.keys());
    function query(name, path, parameters, intervalMs = POLL_INTERVAL_MS) {
      unusedNames.delete(name);
      const [previous, url] = [queries.get(name), getApiUrl(path, parameters)];
      if (previous?.url === url) return previous;
      previous?.controller.abort();
      const result = { url, controller: new AbortController(), data: previous?.data, isLoading: true };
      const querySignal = AbortSignal.any([signal, result.controller.signal]);
      pollQuery(result, { path, parameters, intervalMs, signal: querySignal }, scheduleRender);
      queries.set(name, result);
      return result;
    }
    const [status, site] = [query("status", "status").data, query("site", "site", {}, 30_000).data];
    updateChildren(main, renderPage({ state: getViewState(), query, status, site, signal }));
    for (const name of unusedNames) {
      queries.get(name).controller.abort();
      queries.delete(name);
    }
    showStatus(status, [...queries.values()].map(({ error }) => error).find(isOutageError));
  }

  // Rendering waits while a pointer is down, because moving its target would lose the click.
  function scheduleRender() {
    if (!isRenderPending && !isPointerDown) setTimeout(renderIfPending);
    isRenderPending = true;
  }
  const renderIfPending = () => isRenderPending && !isPointerDown && render();
  const options = { signal, capture: true };
  addEventListener("pointerdown", (event) => (isPointerDown = !event.target.closest?.("select")), options);
  for (const type of ["pointerup", "pointercancel", "contextmenu", "blur"]) {
    addEventListener(
      type,
      () => {
        isPointerDown = false;
        setTimeout(renderIfPending, CLICK_DELAY_MS);
      },
      { signal, capture: type !== "blur" },
    );
  }
  addEventListener("resize", scheduleRender, { signal });
  onViewStateChange(signal, render);
  render();
}

// Writes each response to `result`. Pauses while the tab is hidden, where animation frames do not run.
async function pollQuery(result, { path, parameters, intervalMs, signal }, onUpdate) {
  let previousText;
  while (!signal.aborted) {
    let delayMs = POLL_INTERVAL_MS;
    try {
      const text = await (await sendRequest(path, { query: parameters, signal })).text();
      // An unchanged response keeps its identity, so that lazily rendered charts are not redrawn.
      if (text !== previousText) [result.data, previousText] = [JSON.parse(text), text];
      result.error = null;
      delayMs = Math.max(intervalMs, text.length / MAX_POLLED_BYTES_PER_MS);
    } catch (error) {
      if (result.isLoading || !isOutageError(error)) [result.data, previousText] = [null, null];
      result.error = error;
    }
    if (signal.aborted) return;
    result.isLoading = false;
    onUpdate();
    await new Promise((resolve) => setTimeout(() => requestAnimationFrame(resolve), delayMs));
  }
}

// Renders a query's data or error. While it loads, the style sheet hides the previous data but keeps its size.
export const renderResult = ({ data, error, isLoading }, renderData) =>
  createElement(
    "div",
    { class: "result", "aria-busy": isLoading && "true" },
    data
      ? renderData(data)
      : error && renderEmptyState("Could not load", error.message, isOutageError(error) && " Retrying."),
  );
