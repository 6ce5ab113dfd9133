// Text, number and color formatting shared by all pages.

import { renderBadge, createElement } from "./dom.js";
import { buildUrl } from "./view-state.js";

export { DAY_OPTIONS, TIME_OPTIONS, createDateFormatter } from "./time.js";

const SOURCE_COLORS = {
  engine: "#5b7c99",
  "machinery-impact": "#d9622b",
  "non-machinery-impact": "#a1887f",
  "powered-saw": "#c9a013",
  "alert-signal": "#d43d5b",
  music: "#8a5cd0",
  "human-voice": "#2b8fd9",
  dog: "#3aa56f",
  wind: "#7fa8a3",
  rain: "#4a63c7",
  bird: "#84a82f",
  aircraft: "#c95fb0",
  bell: "#a8742a",
};
const LEVEL_COLORS = ["#b9dfd0", "#e6edb3", "#fbd276", "#f08c4a", "#c9364a", "#6b1d5e"];
const UNCALIBRATED_COLORS = ["#dde8f2", "#9bbbd8", "#4f83b3", "#1f4470"];
// Display text for the fault codes in the API's `faults` field.
const FAULT_LABELS = {
  quiet: "Not reporting",
  "never heard": "Never reported",
  rejected: "Messages rejected",
  no_entry: "No readable entry",
  stale: "Delayed",
  silent: "Silent",
  clipped: "Clipping",
  clock: "Clock error",
  time_unknown: "Recording time unknown",
  truncated: "Truncated audio",
  dropout: "Dropouts",
  losing_segments: "Losing segments",
  imported: "Imported recordings",
  unknown: "Unknown during outage",
};
// These codes do not show that the sensor itself is at fault.
const NEUTRAL_CODES = ["imported", "unknown"];

export const isCoarse = (key) => key.startsWith("coarse.");
// Converts { coarse: { dog: 0.5 } } to { "coarse.dog": 0.5 }.
export const flattenTags = (levels) =>
  Object.fromEntries(
    ["coarse", "fine"].flatMap((level) =>
      Object.entries(levels?.[level] ?? {}).map(([name, value]) => [`${level}.${name}`, value]),
    ),
  );
const stripLevelPrefix = (key) => key.slice(key.indexOf(".") + 1);
export const formatTagName = (key) =>
  stripLevelPrefix(key)
    .replace(/(?<!^non)[-_]/g, " ")
    .replace(/^./, (letter) => letter.toUpperCase());

// A fine tag can have the same name as its coarse parent.
export const formatTagOption = (key) => formatTagName(key) + (isCoarse(key) ? "" : " (fine)");

export function getTagColor(key) {
  if (Object.hasOwn(SOURCE_COLORS, stripLevelPrefix(key))) return SOURCE_COLORS[stripLevelPrefix(key)];
  return `hsl(${[...key].reduce((hue, letter) => (hue * 31 + letter.codePointAt(0)) % 360, 0)} 45% 50%)`;
}

// Sorts the starter's tags in taxonomy order, followed by other tags alphabetically.
export function sortTags(keys) {
  const getRank = (key) => Object.keys(SOURCE_COLORS).indexOf(stripLevelPrefix(key)) + 1 || 99;
  return [...keys].sort((a, b) => getRank(a) - getRank(b) || a.localeCompare(b));
}

export const renderTagChip = (key) =>
  createElement(
    "span",
    { class: "chip", style: { "--color": isCoarse(key) ? getTagColor(key) : "transparent" } },
    formatTagOption(key),
  );

// A scale defines the level fields, unit and color range. Levels of different scales are never combined.
export const CALIBRATED = {
  suffix: "",
  laeq: "laeq",
  lamax: "lamax",
  duration: "calibrated_s",
  unit: "dB(A)",
  low: 40,
  high: 90,
  colors: LEVEL_COLORS,
};
export const UNCALIBRATED = {
  suffix: "_dbfs",
  laeq: "laeq_dbfs",
  lamax: "lamax_dbfs",
  duration: "covered_s",
  unit: "dBFS",
  low: -75,
  high: -15,
  colors: UNCALIBRATED_COLORS,
};
export const selectScale = (...rows) => (rows.some((row) => row.laeq != null) ? CALIBRATED : UNCALIBRATED);
// Returns the scale of an alert or a limit.
export const getAlertScale = ({ unit }) => (unit === "dBFS" ? UNCALIBRATED : CALIBRATED);

export function getLevelStyle(level, { low, high, colors }) {
  const fraction = Math.min(Math.max((level - low) / (high - low), 0), 1);
  const position = fraction * (colors.length - 1);
  const index = Math.min(Math.floor(position), colors.length - 2);
  return {
    background: `color-mix(in oklab, ${colors[index]}, ${colors[index + 1]} ${100 * (position - index)}%)`,
    color: fraction > 0.68 ? "#fff" : "#18222b",
  };
}

export const renderLegend = ({ low, high, unit, colors }) =>
  createElement(
    "span",
    { class: "legend" },
    formatDecibels(low, 0),
    createElement("i", { style: { background: `linear-gradient(90deg in oklab, ${colors})` } }),
    `${formatDecibels(high, 0)} ${unit}`,
  );

export const formatDecibels = (level, digits = 1) =>
  level == null ? "–" : level.toFixed(digits).replace("-", "−");
export const formatLevel = (level, { unit }, digits) =>
  level == null ? "–" : `${formatDecibels(level, digits)}\u00a0${unit}`;
export const renderLevel = (level, { unit }, digits) => [
  formatDecibels(level, digits),
  level != null && createElement("em", {}, unit),
];

export function formatPercent(fraction) {
  if (fraction > 0 && fraction < 0.005) return "<1%";
  // Rounding 99.5% up would hide almost two days of a year.
  return `${Number((100 * fraction).toFixed(fraction >= 0.995 ? 1 : 0))}%`;
}

export const formatCount = (number, noun) =>
  `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;

export const getSensorName = (sensor) => sensor.label || sensor.sensor_id;
export const getSensorUrl = (id, viewState = {}) => buildUrl("/sensor", { id, ...viewState });
export const isSimulated = (sensor) => sensor.flags.includes("simulated");
export const renderSimulatedBadge = (isShown) => isShown && renderBadge("Simulated", "simulated");

// While the daemon receives nothing, a lack of data says nothing about the sensor.
export const getFaults = (sensor, daemonStatus) =>
  sensor.faults.map((code) => (code === "quiet" && daemonStatus?.errors.length ? "unknown" : code));

export const hasFault = (sensor) => sensor.faults.some((code) => !NEUTRAL_CODES.includes(code));

export const getFaultLabels = (sensor) => sensor.faults.map((code) => FAULT_LABELS[code] ?? code);

export const renderHealthBadges = (sensor) =>
  sensor.faults.length
    ? getFaultLabels(sensor).map((fault) => renderBadge(fault, hasFault(sensor) ? "warning" : ""))
    : renderBadge("OK", "good");

// Returns the cause of a sensor's lack of entries, or false if it has recent ones.
export const describeFault = ({ faults, last_rejection: rejection }) =>
  faults.includes("rejected")
    ? `Last rejection: ${rejection.detail} (${rejection.reason})`
    : faults.includes("never heard") && "It is in the settings, but no message has arrived from it.";

// Returns null if the latest entry is stale or silent, because it does not measure the current level.
export const getCurrentLevel = (sensor) =>
  sensor.stale || sensor.flags.includes("silent") ? null : sensor[selectScale(sensor).laeq];

// Sorts loudest first. Calibrated sensors sort before the others, because dBFS and dB(A) are not comparable.
export const compareByLevel = (a, b) => getLevelSortKey(b) - getLevelSortKey(a);

const getLevelSortKey = (sensor) =>
  (getCurrentLevel(sensor) ?? -9999) + (selectScale(sensor) === CALIBRATED ? 1000 : 0);
