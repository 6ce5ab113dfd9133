// One opened hour of the sensor page: its summary, and a chart of its entries while they are retained.

import { renderChart } from "./chart.js";
import {
  renderButton,
  renderButtonGroup,
  renderControls,
  renderEmptyState,
  renderNote,
  renderSection,
  renderStat,
  renderStats,
} from "./dom.js";
import { renderExcerptSection } from "./excerpts.js";
import * as format from "./format.js";
import { renderResult } from "./page.js";
import { getHourState } from "./period.js";
import { renderConditions, renderCoverageStat, selectScale } from "./summary.js";
import { HOUR_MS, formatTimeRange, getHourStart } from "./time.js";
import { buildTimeline } from "./timeline.js";
import { getInteger, setViewState } from "./view-state.js";

const POLL_INTERVAL_MS = 4000;

// Returns the start of the opened hour, or null.
export function getOpenedHour(state, sensor) {
  const time = getInteger(state, "hour", sensor.now + HOUR_MS);
  return time > HOUR_MS ? getHourStart(time, sensor.timezone) : null;
}

export function renderHour(page, sensor, from) {
  const [to, timeZone] = [from + HOUR_MS, sensor.timezone];
  const range = { sensor_id: sensor.sensor_id, from, to };
  const result = page.query("hour", "hour", range, POLL_INTERVAL_MS);
  const limits = page.query("hour limits", "limits", range, 30_000).data;
  const openHour = (time) => setViewState(getHourState(time, timeZone));

  function renderHourData(hour) {
    const { summary, series, has_entries: hasEntries } = hour;
    if (!summary?.covered_s)
      return renderEmptyState(
        "No audio in this hour",
        summary?.silent_s > 0 && "The sensor sent only silence.",
      );
    const scale = selectScale([summary], page.state.get("scale") === "dbfs");
    const [l10, l90] = ["l10", "l90"].map((name) => summary[name + scale.suffix]);
    const methodNote = summary.percentile_method === "fast" ? "" : ", from segments' LAeq";
    const options = { end: hour.to, now: hour.until, timeZone, scale, limits: limits ?? [] };
    return [
      renderStats(
        renderStat("Average, LAeq", format.renderLevel(summary[scale.laeq], scale)),
        renderStat("Peak, LAmax", format.renderLevel(summary[scale.lamax], scale)),
        renderStat(
          "Background, L90",
          format.renderLevel(l90, scale),
          `L10 ${format.formatLevel(l10, scale)}${methodNote}`,
        ),
        renderCoverageStat(summary, scale, hour),
      ),
      renderChart("hour-chart", [hour, limits, scale], (width) =>
        buildTimeline(series, { ...options, width, tagPeriod: hasEntries ? undefined : "the hour" }),
      ),
      !hasEntries && renderNote("This hour's entries have expired, so its stored summary is shown."),
      renderConditions(summary),
    ];
  }

  return renderSection(
    "hour",
    renderControls(
      formatTimeRange(from, to, timeZone),
      format.renderSimulatedBadge(result.data?.summary?.simulated),
    ),
    renderControls(
      renderButtonGroup(
        renderButton("‹", () => openHour(from - HOUR_MS), { label: "Previous hour" }),
        renderButton("›", () => openHour(to), { label: "Next hour", isDisabled: to > sensor.now }),
      ),
      renderButton("Close", () => setViewState({ hour: null, events_page: null }), { label: "Close hour" }),
    ),
    renderResult(result, renderHourData),
    page.site?.has_review && renderExcerptSection(page, "hour", sensor.sensor_id, from, to, timeZone),
  );
}
