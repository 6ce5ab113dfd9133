// Alert episode cards, and a paged list of them.

import { createElement, renderBadge, renderEmptyState, renderPager } from "./dom.js";
import { renderExcerptSection } from "./excerpts.js";
import * as format from "./format.js";
import { getHourState } from "./period.js";
import {
  DAY_OPTIONS,
  TIME_OPTIONS,
  formatExactDuration,
  formatTime,
  formatTimeRange,
  isInBrowserZone,
} from "./time.js";
import { getInteger, setViewState } from "./view-state.js";

const PAGE_SIZE = 4;
const MAX_PAGE_COUNT = 2499;
const CLOSE_REASONS = {
  removed: "its rule or sensor was removed",
  no_data: "the audio stopped",
  reset: "Redis lost its data",
  clock: "the sensor's clock changed",
};

const getPageIndex = (state) => getInteger(state, "alerts_page", MAX_PAGE_COUNT) ?? 0;

// Returns the `limit` that includes the current page, and shows whether there is a next one.
export const getAlertLimit = (state) => (getPageIndex(state) + 1) * PAGE_SIZE + 1;

export function renderAlertList(page, alerts, emptyText) {
  const pageIndex = getPageIndex(page.state);
  const pageAlerts = alerts.slice(pageIndex * PAGE_SIZE, (pageIndex + 1) * PAGE_SIZE);
  return [
    pageAlerts.length
      ? createElement(
          "div",
          { class: "alerts" },
          pageAlerts.map((alert) => renderAlert(page, alert)),
        )
      : renderEmptyState(pageIndex ? "No more alerts" : "No alerts", emptyText),
    renderPager("alerts", pageIndex, alerts.length > (pageIndex + 1) * PAGE_SIZE, (index) =>
      setViewState({ alerts_page: index || null }),
    ),
  ];
}

export function renderAlert(page, alert) {
  const { episode, sensor_id: sensorId, started_at: start, timezone } = alert;
  const isOpen = alert.state === "open";
  const end = alert.ended_at ?? page.status?.now ?? start;
  const timeText = isOpen
    ? `Since ${formatTime(start, timezone, DAY_OPTIONS, TIME_OPTIONS)}`
    : formatTimeRange(start, end, timezone);
  const timeUrl = format.getSensorUrl(sensorId, { period: "day", ...getHourState(start, timezone) });
  const subject = [
    alert.label || sensorId || `Daemon ${alert.daemon}`,
    alert.tag && format.formatTagName(alert.tag),
  ];
  const reason = CLOSE_REASONS[alert.reason];
  return createElement(
    "article",
    { class: isOpen ? "alert open" : "alert", "data-key": episode },
    createElement("strong", {}, alert.rule),
    isOpen ? renderBadge("Open", "danger") : renderBadge("Closed"),
    createElement("p", { class: "subject" }, subject.filter(Boolean).join(" · ")),
    createElement("p", { class: "levels" }, sensorId ? describeLevels(alert) : alert.message),
    createElement(
      "p",
      { class: "time" },
      sensorId ? createElement("a", { href: timeUrl }, timeText) : timeText,
      !isInBrowserZone(start, timezone) && ` (${timezone})`,
      ` · ${formatExactDuration(alert.duration_s ?? (end - start) / 1000)}`,
      reason && ` · closed because ${reason}`,
    ),
    page.site?.excerpt_rules.includes(alert.rule) &&
      renderExcerptSection(page, episode, sensorId, start, alert.ended_at, timezone),
  );
}

// Names the rule's own quantity. A rule without a level condition shows the highest LAeq.
function describeLevels(alert) {
  if (alert.level == null) {
    const scale = format.selectScale(alert);
    return alert[scale.laeq] != null && `LAeq up to ${format.formatLevel(alert[scale.laeq], scale)}`;
  }
  const formatLevel = (level) => format.formatLevel(level, format.getAlertScale(alert));
  const isCurrent = alert.state === "open" && alert.current_level != null;
  const value = isCurrent ? formatLevel(alert.current_level) : `up to ${formatLevel(alert.level)}`;
  return [
    `${alert.quantity_name} ${value}`,
    isCurrent && alert.current_level < alert.level && `highest ${formatLevel(alert.level)}`,
    alert.limit != null && `limit ${formatLevel(alert.limit)}`,
  ]
    .filter(Boolean)
    .join(" · ");
}
