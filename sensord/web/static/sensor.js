// Sensor page: the latest entry, a live chart, history, events and alerts.

import { getAlertLimit, renderAlert, renderAlertList } from "./alerts.js";
import { renderChart } from "./chart.js";
import {
  createElement,
  renderBadge,
  renderBar,
  renderCard,
  renderControls,
  renderEmptyState,
  renderNote,
  renderSection,
} from "./dom.js";
import { renderEvents } from "./events.js";
import * as format from "./format.js";
import { renderHistory } from "./history.js";
import { getOpenedHour, renderHour } from "./hour.js";
import { renderResult, runPage } from "./page.js";
import { formatPeriod, getPeriod } from "./period.js";
import { HOUR_MS, MINUTE_MS, formatAge, getLocalDate } from "./time.js";
import { buildTimeline } from "./timeline.js";

const LIVE_STEP_MS = 10_000;
const LIVE_RANGE_MS = 15 * MINUTE_MS;
const MAX_PROBABILITY_COUNT = 6;

export function renderSensorPage(main, signal) {
  let scrolledHour = null;
  runPage(main, signal, (page) => {
    const result = page.query("sensor", "sensor", { sensor_id: page.state.get("id") ?? "" });
    if (result.error?.status === 404)
      return createElement(
        "div",
        { class: "card" },
        renderEmptyState("No such sensor", result.error.message),
      );
    if (!result.data) return renderResult(result);
    const sensor = { ...result.data, faults: format.getFaults(result.data, page.status) };
    document.title = `${format.getSensorName(sensor)} · sensord`;
    const hour = getOpenedHour(page.state, sensor);
    // The cards above the hour change height as they load, so scroll once they have.
    if (hour !== scrolledHour)
      requestAnimationFrame(() => {
        if (hour && main.querySelector("#live [aria-busy], #history [aria-busy], #hour [aria-busy]")) return;
        scrolledHour = hour;
        document.getElementById("hour")?.scrollIntoView({ block: "nearest" });
      });
    return renderSensor(page, sensor, hour);
  });
}

function renderSensor(page, sensor, hour) {
  const period = getPeriod(page.state, getLocalDate(sensor.now, sensor.timezone));
  const sensorId = sensor.sensor_id;
  const openAlerts = page.query("open alerts", "alerts", { sensor_id: sensorId, state: "open" }).data ?? [];
  const header = [
    renderHeader(sensor, openAlerts),
    openAlerts.length > 0 &&
      createElement(
        "div",
        { class: "alerts", id: "open-alerts" },
        openAlerts.map((alert) => renderAlert(page, alert)),
      ),
  ];
  if (sensor.heard_at == null)
    return [
      header,
      createElement("div", { class: "card" }, renderEmptyState("No data", format.describeFault(sensor))),
    ];
  const [historyCard, detailCards] = renderHistory(page, sensor, period);
  const alertQuery = {
    sensor_id: sensorId,
    state: "closed",
    first: period.first,
    last: period.last,
    limit: getAlertLimit(page.state),
  };
  return [
    header,
    createElement(
      "div",
      { class: "columns wide-right", id: "current" },
      renderCard(
        sensor.stale ? "Last segment" : "Now",
        null,
        createElement("div", { id: "now" }, renderLatestEntry(sensor)),
      ),
      renderLiveChart(page, sensor),
    ),
    historyCard,
    hour && renderHour(page, sensor, hour),
    renderEvents(page, sensor, period, hour),
    detailCards,
    renderSection(
      "alerts",
      ["Closed alerts ", createElement("small", {}, formatPeriod(period))],
      null,
      renderResult(page.query("alerts", "alerts", alertQuery, 4000), (alerts) =>
        renderAlertList(page, alerts),
      ),
    ),
  ];
}

function renderHeader(sensor, openAlerts) {
  const details = [
    sensor.label && `Sensor ${sensor.sensor_id}`,
    sensor.latitude != null && `${sensor.latitude.toFixed(4)}, ${sensor.longitude.toFixed(4)}`,
    `times in ${sensor.timezone}`,
    sensor.latest && `model ${sensor.latest.model}`,
    sensor.heard_at != null && format.describeFault(sensor),
  ];
  return createElement(
    "div",
    { class: "title" },
    createElement("h1", {}, sensor.label || `Sensor ${sensor.sensor_id}`),
    format.renderHealthBadges(sensor),
    openAlerts.length > 0 && renderBadge("Open alert", "danger"),
    format.renderSimulatedBadge(format.isSimulated(sensor)),
    renderNote(details.filter(Boolean).join(" · ")),
  );
}

function renderLiveChart({ query }, { sensor_id: sensorId, now, timezone: timeZone }) {
  const [to, nextHour] = [LIVE_STEP_MS, HOUR_MS].map((stepMs) => Math.ceil(now / stepMs) * stepMs);
  const result = query("live", "series", {
    sensor_id: sensorId,
    from: to - LIVE_RANGE_MS,
    to,
    step: LIVE_STEP_MS / 1000,
  });
  const limits = query(
    "live limits",
    "limits",
    { sensor_id: sensorId, from: nextHour - 2 * HOUR_MS, to: nextHour },
    30_000,
  ).data;
  const renderPoints = (points) =>
    points.some((point) => point.covered_s)
      ? renderChart("live-chart", [points, limits], (width) => {
          const [end, scale] = [points.at(-1).time + LIVE_STEP_MS, format.selectScale(...points)];
          return buildTimeline(points, { width, end, timeZone, scale, limits: limits ?? [] });
        })
      : renderEmptyState("No audio in the last 15 minutes");
  return renderSection(
    "live",
    renderControls(
      "Last 15 minutes",
      format.renderSimulatedBadge(result.data?.some((point) => point.simulated)),
    ),
    null,
    // The range slides at every step, so the previous response remains valid while the next one loads.
    renderResult({ ...result, isLoading: result.isLoading && !result.data }, renderPoints),
  );
}

function renderLatestEntry(sensor) {
  const { latest, thresholds, present } = sensor;
  if (!latest) return renderEmptyState("No readable entry");
  const scale = format.selectScale(latest);
  const isSilent = sensor.flags.includes("silent");
  const probabilities = format.flattenTags(latest);
  const coarseTags = Object.keys(probabilities).filter(format.isCoarse);
  const getRank = (key) => probabilities[key] + present.includes(key);
  const topTags = coarseTags.toSorted((a, b) => getRank(b) - getRank(a)).slice(0, MAX_PROBABILITY_COUNT);
  const renderProbability = (key) =>
    createElement(
      "div",
      { class: present.includes(key) ? "probability present" : "probability", "data-key": key },
      createElement("span", {}, format.formatTagName(key)),
      renderBar(probabilities[key], format.getTagColor(key), thresholds[key]),
      createElement("span", {}, probabilities[key].toFixed(2)),
    );
  // Omit fine tags that have the same name as a coarse tag.
  const fineTags = present.filter(
    (key) => !coarseTags.some((coarseTag) => format.formatTagName(coarseTag) === format.formatTagName(key)),
  );
  return [
    createElement(
      "div",
      { class: sensor.stale ? "reading stale" : "reading" },
      createElement("strong", {}, format.renderLevel(isSilent ? null : latest[scale.laeq], scale)),
      renderNote(
        !isSilent && `LAmax ${format.formatLevel(latest[scale.lamax], scale)}`,
        createElement("br"),
        formatAge(latest.recorded_at + 1000 * latest.duration, sensor.now),
      ),
    ),
    format.sortTags(topTags).map(renderProbability),
    renderNote(
      fineTags.length
        ? `Fine tags: ${fineTags.map(format.formatTagName).join(", ")}.`
        : "A source is detected at or above the marked threshold.",
    ),
  ];
}
