// Level chart with limits, and one lane per source. Steps without audio are left blank.

import { PLOT_TOP, buildStepPath, createTimePlot, renderLegendItem } from "./chart.js";
import { createSvgElement } from "./dom.js";
import * as format from "./format.js";
import {
  DAY_OPTIONS,
  HOUR_MS,
  MINUTE_MS,
  SECOND_OPTIONS,
  TIME_OPTIONS,
  formatDuration,
  formatTime,
  formatTimeRange,
} from "./time.js";

const PLOT_HEIGHT = 140;
const LANE_HEIGHT = 14;
const MAX_LANE_COUNT = 12;
const OPACITY_STEP_COUNT = 20;
const MIN_WIDE_LAYOUT_PX = 520;

// Returns a specification for `renderChart`. Each of `points` starts at its `time`, and the last ends at `end`.
// `tagPeriod` names the time that the points' `present` fractions refer to.
export function buildTimeline(
  points,
  { width, end, now = end, timeZone, scale, limits = [], tagPeriod = "the time", getAction },
) {
  const rows = points.map((point) => ({ ...point, present: format.flattenTags(point.present) }));
  const [start, tags] = [rows[0].time, format.sortTags(selectTopTags(rows))];
  const isNarrow = width < MIN_WIDE_LAYOUT_PX;
  const [left, laneSpacing] = isNarrow ? [30, 35] : [146, 19];
  const lanesTop = PLOT_TOP + PLOT_HEIGHT + 12;
  const gridBottom = lanesTop + tags.length * laneSpacing;
  const visibleLimits = limits.filter(
    (span) => format.getAlertScale(span) === scale && span.start < end && span.end > start,
  );
  const levels = [
    ...rows.flatMap((row) => [row[scale.laeq], row[scale.lamax]]).filter((level) => level != null),
    ...visibleLimits.map((span) => span.limit),
  ];
  const plot = createTimePlot({
    start,
    end,
    now,
    timeZone,
    levels,
    left,
    width,
    plotHeight: PLOT_HEIGHT,
    gridBottom,
  });
  const { scaleX, scaleY } = plot;
  const cells = rows.map((row, index) => {
    const [x, rowEnd] = [scaleX(row.time), rows[index + 1]?.time ?? end];
    return {
      key: row.time,
      row,
      end: rowEnd,
      x,
      y: PLOT_TOP,
      width: scaleX(rowEnd) - x,
      height: gridBottom - PLOT_TOP,
    };
  });
  const levelCells = cells.filter(({ row }) => row[scale.laeq] != null);
  const renderRect = ({ x, width }, y, height, attributes) =>
    createSvgElement("rect", { x, y, width, height, ...attributes });

  function renderLevelBar(cell) {
    const level = cell.row[scale.laeq];
    const [meanY, peakY] = [scaleY(level), scaleY(cell.row[scale.lamax] ?? level)];
    return [
      renderRect(cell, peakY, Math.max(meanY - peakY, 0), { class: "peak" }),
      renderRect(cell, meanY, PLOT_TOP + PLOT_HEIGHT - meanY, {
        style: { fill: format.getLevelStyle(level, scale).background },
      }),
    ];
  }

  function renderLane(key, index) {
    const top = lanesTop + (index + 1) * laneSpacing - LANE_HEIGHT - 2;
    const position = isNarrow ? { x: left, y: top - 3 } : { x: left - 8, y: top + 11, "text-anchor": "end" };
    // One path per opacity is much faster to draw than one rectangle per step.
    const cellsByOpacity = Map.groupBy(
      cells.filter(({ row }) => row.present[key] > 0),
      ({ row }) => Math.ceil(OPACITY_STEP_COUNT * (0.1 + 0.9 * row.present[key])) / OPACITY_STEP_COUNT,
    );
    return createSvgElement(
      "g",
      { fill: format.getTagColor(key) },
      createSvgElement("text", position, format.formatTagName(key)),
      renderRect({ x: left, width: scaleX(now) - left }, top, LANE_HEIGHT, { class: "lane" }),
      [...cellsByOpacity].map(([opacity, group]) =>
        createSvgElement("path", {
          class: "presence",
          "fill-opacity": opacity,
          d: group.map(({ x, width }) => `M${x} ${top}h${width}v${LANE_HEIGHT}H${x}`).join(""),
        }),
      ),
    );
  }

  const limitPath = visibleLimits.map(
    (span) => `M${scaleX(span.start)} ${scaleY(span.limit)}H${scaleX(span.end)}`,
  );
  const meanSteps = levelCells.map((cell) => ({ ...cell, y: scaleY(cell.row[scale.laeq]) }));
  return {
    label: "Level and sources over time",
    height: gridBottom + 22,
    cells,
    shapes: [
      plot.grid,
      createSvgElement("g", {}, levelCells.map(renderLevelBar)),
      createSvgElement("path", { class: "mean", d: buildStepPath(meanSteps) }),
      limitPath.length > 0 && createSvgElement("path", { class: "limit", d: limitPath.join("") }),
      tags.map(renderLane),
    ],
    describeCell: (cell) => [
      formatStep(cell.row.time, cell.end, timeZone) + (cell.row.simulated ? " (simulated)" : ""),
      ...(cell.row.time >= now ? ["In the future"] : describePoint(cell.row, scale, tagPeriod)),
      ...visibleLimits.filter((span) => span.start < cell.end && span.end > cell.row.time).map(describeLimit),
    ],
    getAction: getAction && (({ row }) => row.time < now && getAction(row.time)),
    legend: [
      renderLegendItem("mean", `LAeq, ${scale.unit}`),
      renderLegendItem("peak", "Up to LAmax"),
      [...new Set(visibleLimits.map(describeLimit))].map((text) => renderLegendItem("limit", text)),
      tags.length > 0 && "A source's lane is more opaque where it was detected for longer.",
    ],
  };
}

// A calendar day lasts 23 to 25 hours.
export const formatStep = (start, end, timeZone) =>
  end - start >= 23 * HOUR_MS
    ? formatTime(start, timeZone, DAY_OPTIONS)
    : formatTimeRange(start, end, timeZone, end - start < MINUTE_MS ? SECOND_OPTIONS : TIME_OPTIONS);

function describePoint(row, scale, tagPeriod) {
  if (row[scale.laeq] == null) return [row.covered_s ? "Not calibrated" : "No audio"];
  const sources = Object.entries(row.present)
    .filter(([key, fraction]) => format.isCoarse(key) && fraction > 0)
    .sort((a, b) => b[1] - a[1])
    .map(([key, fraction]) => `${format.formatTagName(key)} ${format.formatPercent(fraction)}`);
  return [
    `LAeq ${format.formatLevel(row[scale.laeq], scale)}`,
    `LAmax ${format.formatLevel(row[scale.lamax], scale)}`,
    sources.length > 0 && `${sources.join(", ")} of ${tagPeriod}`,
  ];
}

function describeLimit(span) {
  const quantity = span.quantity === "lamax" ? "LAmax" : "LAeq";
  const period = span.period_s ? ` over ${formatDuration(span.period_s)}` : "";
  const limit = format.formatLevel(span.limit, format.getAlertScale(span));
  return `Limit ${limit} ${quantity}${period} (${span.rule})`;
}

function selectTopTags(rows) {
  const totals = new Map();
  for (const [key, fraction] of rows.flatMap((row) => Object.entries(row.present))) {
    if (format.isCoarse(key) && fraction > 0) totals.set(key, (totals.get(key) ?? 0) + fraction);
  }
  return [...totals.keys()].sort((a, b) => totals.get(b) - totals.get(a)).slice(0, MAX_LANE_COUNT);
}
