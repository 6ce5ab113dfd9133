// Statistics of a period's total, shared by the history, the hour and the comparison.

import { createElement, renderStat } from "./dom.js";
import * as format from "./format.js";
import { formatDuration } from "./time.js";

const CONDITIONS = { wind_s: "wind", rain_s: "rain", clipped_s: "clipping" };

// Returns the fraction of the elapsed time, `start` to `until`, that the levels of `scale` are computed from.
export const computeCoverage = (total, scale, start, until) =>
  Math.min(1, (1000 * total[scale.duration]) / Math.max(until - start, 1));

export function renderCoverageStat(total, scale, { from, to, until }) {
  const noun = isPartlyCalibrated(total) && scale === format.CALIBRATED ? "calibrated audio" : "audio";
  return renderStat(
    until < to ? "Coverage so far" : "Coverage",
    format.formatPercent(computeCoverage(total, scale, from, until)),
    `${formatDuration(total[scale.duration])} of ${noun}`,
  );
}

export const isPartlyCalibrated = (total) => total.calibrated_s > 0 && total.calibrated_s < total.covered_s;

// `isDbfsRequested` is the view state's choice, which shows the uncalibrated time as well.
export const selectScale = (points, isDbfsRequested) =>
  isDbfsRequested ? format.UNCALIBRATED : format.selectScale(...points);

export function renderConditions(total) {
  const durations = Object.entries(CONDITIONS)
    .filter(([field]) => total[field] > 0)
    .map(([field, name]) => `${formatDuration(total[field])} of ${name}`);
  return (
    durations.length > 0 &&
    createElement("p", { class: "conditions note" }, `The levels include ${durations.join(", ")}.`)
  );
}

export const findMainSource = (sources) => sources.find((source) => format.isCoarse(source.tag));
