// History of the sensor page: a calendar period's levels, sources and daily levels.

import { getApiUrl } from "./api.js";
import { renderChart } from "./chart.js";
import {
  createElement,
  renderBar,
  renderControls,
  renderEmptyState,
  renderPager,
  renderNote,
  renderSection,
  renderSelect,
  renderStat,
  renderStats,
  renderTable,
} from "./dom.js";
import * as format from "./format.js";
import { buildHeatMap } from "./heat-map.js";
import { renderResult } from "./page.js";
import { formatPeriod, getHourState, getPeriodState, renderPeriodPicker } from "./period.js";
import {
  findMainSource,
  isPartlyCalibrated,
  renderConditions,
  renderCoverageStat,
  selectScale,
} from "./summary.js";
import {
  DAY_OPTIONS,
  HOUR_MS,
  TIME_OPTIONS,
  formatDuration,
  formatTime,
  formatTimeRange,
  getLocalDate,
} from "./time.js";
import { buildTimeline } from "./timeline.js";
import { buildUrl, getInteger, getViewUrl, setViewState } from "./view-state.js";

const DAYS_PER_PAGE = 11;

// Returns the history card, and the cards of its details.
export function renderHistory({ state, query }, sensor, period) {
  const [range, intervalMs] = [
    { sensor_id: sensor.sensor_id, first: period.first, last: period.last },
    period.pollIntervalMs,
  ];
  const isDbfsRequested = state.get("scale") === "dbfs";
  const result = query(
    "history",
    "history",
    { ...range, step: period.step, dbfs: isDbfsRequested },
    intervalMs,
  );
  // A limit cannot be compared with steps that are longer than an hour.
  const limits = period.step === 3600 ? query("limits", "limits", range, 30_000).data : null;
  const total = result.data?.total;
  const scale = total && selectScale([total], isDbfsRequested);
  const hasAudio = total?.covered_s > 0;
  const renderChartAndStats = (history) =>
    hasAudio
      ? [
          renderPeriodStats(history, scale),
          renderScaleNotice(total, isDbfsRequested),
          renderChart("history-chart", [history, limits, scale], (width) =>
            buildPeriodTimeline(history, { width, scale, limits: limits ?? [] }),
          ),
          renderConditions(total),
        ]
      : renderEmptyPeriod(sensor, period);
  const card = renderSection(
    "history",
    renderControls(formatPeriod(period), format.renderSimulatedBadge(total?.simulated)),
    renderPeriodPicker(period),
    renderResult(result, renderChartAndStats),
    renderActions(range, period, hasAudio),
  );
  return [card, hasAudio && renderDetails(result, scale, state, sensor.now)];
}

function renderEmptyPeriod({ recorded_at: latestTime, timezone }, { name, first, last }) {
  const latestDate = latestTime && getLocalDate(latestTime, timezone);
  const href = getViewUrl(getPeriodState(name, latestDate));
  return renderEmptyState(
    "No audio in this period",
    "Missing or silent audio is a gap, not quiet time. ",
    latestDate &&
      (latestDate < first || latestDate > last) &&
      createElement("a", { href }, "Go to the latest audio"),
  );
}

const renderActions = (range, period, hasAudio) =>
  createElement(
    "p",
    { class: "actions" },
    hasAudio &&
      createElement(
        "a",
        { class: "button", href: getApiUrl("report", range), target: "_blank", "data-key": "report" },
        "Report",
      ),
    createElement(
      "a",
      {
        class: "button",
        href: buildUrl("/compare", { id: range.sensor_id, period: period.name, date: period.date }),
      },
      "Compare",
    ),
  );

function renderPeriodStats(history, scale) {
  const { total, timezone } = history;
  const source = findMainSource(history.sources);
  // Schema version 1 has only the hour of a maximum.
  const [peakTime, peakHour] = [total[`${scale.lamax}_at`], history.peak_hours[scale.lamax]];
  const peakText = peakTime
    ? formatTime(peakTime, timezone, DAY_OPTIONS, TIME_OPTIONS)
    : formatTimeRange(peakHour, peakHour + HOUR_MS, timezone);
  return renderStats(
    renderStat(
      "Average, LAeq",
      format.renderLevel(total[scale.laeq], scale),
      !total.calibrated_s && "not calibrated",
    ),
    renderStat(
      "Peak, LAmax",
      format.renderLevel(total[scale.lamax], scale),
      createElement("a", { href: getViewUrl(getHourState(peakTime ?? peakHour, timezone)) }, peakText),
    ),
    renderStat(
      "Main source",
      source ? format.formatTagName(source.tag) : "–",
      source && `${format.formatPercent(source.energy_share)} of the sound energy`,
    ),
    renderCoverageStat(total, scale, history),
  );
}

function renderScaleNotice(total, isDbfsRequested) {
  if (!isPartlyCalibrated(total) && !(isDbfsRequested && total.calibrated_s)) return null;
  const [text, linkText] = isDbfsRequested
    ? ["All audio is shown in dBFS, without calibration.", "Show the calibrated part in dB(A)"]
    : [
        `${formatDuration(total.covered_s - total.calibrated_s)} of uncalibrated audio is left out.`,
        "Show all audio in dBFS",
      ];
  const link = createElement("a", { href: getViewUrl({ scale: isDbfsRequested ? null : "dbfs" }) }, linkText);
  return createElement("p", { class: "notice" }, `${text} `, link);
}

function buildPeriodTimeline({ series, quarters, to, until, timezone }, options) {
  const stepMs = series[1].time - series[0].time;
  const getAction = (time) => {
    if (stepMs === HOUR_MS) return { text: "Open this hour", changes: getHourState(time, timezone) };
    return { text: "Open this day", changes: getPeriodState("day", getLocalDate(time, timezone)) };
  };
  return buildTimeline(quarters ?? series, {
    ...options,
    end: to,
    now: until,
    timeZone: timezone,
    tagPeriod: quarters ? "the hour" : undefined,
    getAction,
  });
}

function renderDetails(result, scale, state, now) {
  const history = result.data;
  const tags = history.sources.map(({ tag }) => tag);
  const tag = tags.includes(state.get("heat")) ? state.get("heat") : null;
  const heatSelect = renderSelect(
    "Heat map of",
    [["", "Level"], ...tags.map((key) => [key, format.formatTagOption(key)])],
    tag ?? "",
    (heat) => setViewState({ heat }),
  );
  const heatMap = renderChart("heat-chart", [history, scale, tag], (width) =>
    buildHeatMap(history.week, { width, scale, tag }),
  );
  return [
    createElement(
      "div",
      { class: "columns wide-left", id: "profile" },
      renderSection(
        "heat",
        "By hour and weekday",
        heatSelect,
        renderResult(result, () => heatMap),
      ),
      renderSection(
        "sources",
        "Sources",
        null,
        renderResult(result, () => renderSourceShares(history.sources, scale)),
      ),
    ),
    renderSection(
      "days",
      "Day, evening and night levels",
      null,
      renderResult(result, () => renderDailyLevels(history, state, now)),
    ),
  ];
}

function renderSourceShares(sources, scale) {
  const rows = sources
    .filter(({ tag }) => format.isCoarse(tag))
    .map(({ tag, energy_share: energyShare, time_share: timeShare, level }) => ({
      key: tag,
      cells: [
        format.formatTagName(tag),
        [renderBar(energyShare, format.getTagColor(tag)), format.formatPercent(energyShare)],
        format.formatPercent(timeShare),
        format.formatDecibels(level, 0),
      ],
    }));
  if (!rows.length) return renderNote("No source was detected.");
  return [
    renderTable("shares", ["Source", "Sound energy", "Time", scale.unit], rows),
    renderNote(
      "A model estimates the sources. All sound during a source's events counts toward it, " +
        "so shares can add up to over 100%.",
    ),
  ];
}

function renderDailyLevels(
  { days, preceding_day: precedingDay, period_levels: periodLevels, timezone },
  state,
  now,
) {
  const renderRow = (day, suffix) => {
    const scale = day.calibrated ? format.CALIBRATED : format.UNCALIBRATED;
    const elapsedFraction = Math.min(1, (now - day.start) / (day.end - day.start));
    return {
      key: `${day.start} ${day.end}`,
      cells: [
        [formatTimeRange(day.start, day.end, timezone), suffix && createElement("small", {}, suffix)],
        ...[day.lday, day.levening, day.lnight].map((level) => format.formatLevel(level, scale)),
        createElement("strong", {}, format.formatLevel(day.lden, scale)),
        format.formatPercent(Math.min(1, day.coverage / elapsedFraction)) +
          (elapsedFraction < 1 ? " so far" : ""),
      ],
    };
  };
  const allRows = [
    days.length > 1 && periodLevels && [periodLevels, "whole period"],
    ...days.toReversed().map((day) => [day]),
    precedingDay && [precedingDay, "starts before this period"],
  ].filter(Boolean);
  const pageCount = Math.ceil(allRows.length / DAYS_PER_PAGE);
  const pageIndex = getInteger(state, "days_page", pageCount) ?? 0;
  const rows = allRows
    .slice(pageIndex * DAYS_PER_PAGE, (pageIndex + 1) * DAYS_PER_PAGE)
    .map((row) => renderRow(...row));
  return [
    renderTable("days stacked", ["Span", "Lday", "Levening", "Lnight", "Lden", "Coverage"], rows),
    renderPager("daily levels", pageIndex, pageIndex + 1 < pageCount, (index) =>
      setViewState({ days_page: index || null }),
    ),
    renderNote(
      "Each row is a day and the night after it, so the early hours belong to the previous date's row. " +
        "A level needs audio in half of its hours.",
    ),
  ];
}
