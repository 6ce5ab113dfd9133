// Review page: the queue of unlabeled clips, the list of labeled clips, and the editor for either.

import { createElement, renderCard, renderEmptyState, setChildren } from "./dom.js";
import { fetchReviewJson, formatClipTime, formatTags, getPresentTags, renderWithToken } from "./review-api.js";
import { renderLabelEditor } from "./review-editor.js";
import { createLabeledQueue, createUnlabeledQueue } from "./review-queues.js";

const PAGE_SIZE = 50;

const getLabeledUrl = (query) => `#/review?${new URLSearchParams({ view: "labelled", ...query })}`;

export function renderReviewPage(main, signal, query) {
  document.title = "Review · sensord";
  const [isLabeledView, clipName] = [query.get("view") === "labelled", query.get("clip")];
  const renderTab = (text, href, isCurrent) =>
    createElement("a", { href, "aria-current": isCurrent && "page" }, text);
  const tabs = createElement(
    "div",
    { class: "review-tabs" },
    renderTab("To label", "#/review", !isLabeledView),
    renderTab("Labelled", getLabeledUrl(), isLabeledView),
  );
  return renderWithToken(main, signal, async () => {
    if (isLabeledView && !clipName) {
      const pageNumber = Math.max(1, Number.parseInt(query.get("page")) || 1);
      return setChildren(main, tabs, await renderLabeledList(pageNumber, signal));
    }
    const showInAddress = (clip) => history.replaceState(history.state, "", getLabeledUrl({ clip }));
    const queue = isLabeledView
      ? await createLabeledQueue(clipName, showInAddress, signal)
      : await createUnlabeledQueue(signal);
    renderLabelEditor(main, tabs, queue, signal);
  });
}

async function renderLabeledList(pageNumber, signal) {
  const query = { offset: (pageNumber - 1) * PAGE_SIZE, limit: PAGE_SIZE };
  const { total, clips } = await fetchReviewJson("/labelled", { query, signal });
  const renderPageLink = (text, page) => createElement("a", { href: getLabeledUrl({ page }) }, text);
  const rows = clips.map((clip) =>
    createElement(
      "a",
      { href: getLabeledUrl({ clip: clip.name }), "data-name": clip.name },
      createElement("strong", {}, formatTags(getPresentTags(clip))),
      createElement("span", {}, `Sensor ${clip.sensor_id}, ${formatClipTime(clip.recorded_at, clip.timezone)}`),
      createElement("small", {}, `Labelled ${formatClipTime(clip.labelled_at, clip.timezone)}`),
    ),
  );
  return renderCard(
    "Labelled clips, newest first",
    createElement(
      "span",
      { class: "controls" },
      pageNumber > 1 && renderPageLink("Newer", pageNumber - 1),
      rows.length > 0 && `${query.offset + 1}–${query.offset + rows.length} of ${total}`,
      query.offset + PAGE_SIZE < total && renderPageLink("Older", pageNumber + 1),
    ),
    rows.length
      ? createElement("div", { class: "labeled-clips" }, rows)
      : renderEmptyState("No labelled clips here", "Each clip that you confirm is listed, to play and correct."),
  );
}
