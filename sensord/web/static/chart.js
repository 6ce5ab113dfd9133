// An SVG chart whose values can be read by mouse, touch and keyboard, and the axes of time charts.

import { createElement, createSvgElement, renderButton, renderLazily, updateChildren } from "./dom.js";
import { formatDecibels } from "./format.js";
import { DAY_MS, MINUTE_MS, TIME_OPTIONS, formatTime, getUtcOffsetMs } from "./time.js";
import { setViewState } from "./view-state.js";

export const PLOT_TOP = 10;
const TICK_SPACING_PX = 70;

// `render(width)` returns the chart's specification, and is called only if `dependencies` change:
//   legend                   Optional content below the chart.
//   label, height, shapes    The accessible name, the height in pixels and the SVG content.
//   cells                    The selectable rectangles in reading order: { key, x, y, width, height }.
//   columnCount              The cells per row, if there are several rows.
//   describeCell(cell)       Returns the readout's title, followed by its values.
//   getAction(cell)          Optional. Returns { text, changes }. A click or Enter applies the view changes.
export const renderChart = (id, dependencies, render) =>
  renderLazily(id, [...dependencies, innerWidth], (container) => {
    const width = Math.max(container.clientWidth, 200);
    return renderInteractiveChart(container, width, render(width));
  });

// The container outlives each render, so it identifies the selection across refreshes.
const selectedKeyByContainer = new WeakMap();
let lastPointerType;

function renderInteractiveChart(container, width, chart) {
  const { label, height, shapes, cells, columnCount = 1, describeCell, getAction } = chart;
  const getSelectedIndex = () => cells.findIndex(({ key }) => key === selectedKeyByContainer.get(container));
  const renderCursor = (cell) =>
    cell && createSvgElement("rect", { x: cell.x, y: cell.y, width: cell.width, height: cell.height });

  function renderReadout(cell) {
    if (!cell) return "Point, tap or use the arrow keys to read values.";
    const [[title, ...values], action] = [describeCell(cell).filter(Boolean), getAction?.(cell)];
    return [
      createElement("strong", {}, title),
      values.map((value) => createElement("span", {}, value)),
      action && renderButton(action.text, () => setViewState(action.changes)),
    ];
  }

  function selectCell(cell) {
    selectedKeyByContainer.set(container, cell.key);
    updateChildren(container.querySelector(".cursor"), renderCursor(cell));
    updateChildren(container.querySelector(".readout"), renderReadout(cell));
  }

  function selectCellAtPointer(event) {
    const bounds = event.currentTarget.getBoundingClientRect();
    const [x, y] = [event.clientX - bounds.left, event.clientY - bounds.top].map(
      (offset) => (offset * width) / bounds.width,
    );
    const getDistance = (cell) =>
      Math.max(cell.x - x, x - cell.x - cell.width, 0) + Math.max(cell.y - y, y - cell.y - cell.height, 0);
    selectCell(cells.reduce((best, cell) => (getDistance(cell) < getDistance(best) ? cell : best)));
    lastPointerType = event.pointerType;
  }

  const runAction = () => container.querySelector(".readout button")?.click();

  function handleKey(event) {
    if (event.key === "Enter") return runAction();
    const pageStep = Math.ceil(cells.length / 10);
    const offset = {
      ...{ ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount },
      ...{ PageUp: -pageStep, PageDown: pageStep, Home: -Infinity, End: Infinity },
    }[event.key];
    if (!offset || event.altKey || event.metaKey) return;
    event.preventDefault();
    selectCell(cells[Math.max(0, Math.min(getSelectedIndex() + offset, cells.length - 1))]);
  }

  const selectedCell = cells[getSelectedIndex()];
  return [
    createSvgElement(
      "svg",
      {
        class: getAction ? "chart selectable" : "chart",
        viewBox: `0 0 ${width} ${height}`,
        role: "application",
        "aria-label": `${label}. The arrow keys read its values.`,
        tabindex: 0,
        onpointerdown: selectCellAtPointer,
        onpointermove: selectCellAtPointer,
        // A tap only reads the value, because a touch screen cannot hover. The readout has the button.
        onclick: () => lastPointerType === "mouse" && runAction(),
        onkeydown: handleKey,
      },
      createSvgElement("g", {}, shapes),
      createSvgElement("g", { class: "cursor" }, renderCursor(selectedCell)),
    ),
    createElement("p", { class: "readout", "aria-live": "polite" }, renderReadout(selectedCell)),
    chart.legend && createElement("p", { class: "note chart-legend" }, chart.legend),
  ];
}

export const renderLegendItem = (className, text, style = {}) =>
  createElement("span", {}, createElement("i", { class: className, style }), text);

// Returns the scales and the grid of a plot of `levels` over time. The time grid extends to `gridBottom`.
export function createTimePlot({ start, end, now, timeZone, levels, left, width, plotHeight, gridBottom }) {
  const low = 10 * Math.floor((Math.min(...levels) - 2) / 10);
  const high = 10 * Math.ceil((Math.max(...levels) + 1) / 10);
  const scaleX = (time) => left + Math.min(Math.max((time - start) / (end - start), 0), 1) * (width - left);
  const scaleY = (level) => PLOT_TOP + ((high - level) / (high - low)) * plotHeight;
  const gridStep = high - low > 60 ? 20 : 10;
  const gridLevels = Array.from(
    { length: (high - low) / gridStep + 1 },
    (_, index) => low + index * gridStep,
  );
  const grid = [
    now < end &&
      createSvgElement("path", {
        class: "future",
        d: `M${scaleX(now)} ${PLOT_TOP}H${width}V${gridBottom}H${scaleX(now)}`,
      }),
    gridLevels.map((level) => [
      createSvgElement("path", { class: "grid", d: `M${left} ${scaleY(level)}H${width}` }),
      createSvgElement(
        "text",
        { x: left - 6, y: scaleY(level) + 4, "text-anchor": "end" },
        formatDecibels(level, 0),
      ),
    ]),
    computeTicks(start, end, (width - left) / TICK_SPACING_PX, timeZone).map(([time, label]) => [
      createSvgElement("path", { class: "grid", d: `M${scaleX(time)} ${PLOT_TOP}V${gridBottom + 4}` }),
      scaleX(time) < width - 24 &&
        createSvgElement("text", { x: scaleX(time), y: gridBottom + 17, "text-anchor": "middle" }, label),
    ]),
  ];
  return { scaleX, scaleY, grid };
}

// Returns the SVG path of a step line. `steps` is a list of { x, width, y }, which may have gaps.
export const buildStepPath = (steps) =>
  steps
    .map(({ x, width, y }, index) => {
      const isAdjacent = index > 0 && x - steps[index - 1].x - steps[index - 1].width < 1e-6;
      return `${isAdjacent ? "L" : "M"}${x} ${y}h${width}`;
    })
    .join("");

// Returns at most `maxTickCount` [time, label] pairs, at round times in `timeZone`.
function computeTicks(start, end, maxTickCount, timeZone) {
  const subDaySteps = [1, 2, 5, 10, 15, 30, 60, 180, 360, 720].map((minutes) => minutes * MINUTE_MS);
  const step = [...subDaySteps, ...[1, 2, 7, 14].map((days) => days * DAY_MS)].find(
    (candidate) => (end - start) / candidate <= maxTickCount,
  );
  const getOffsetMs = (time) => getUtcOffsetMs(time, timeZone);
  const [spacing, localStart] = [step ?? DAY_MS, start + getOffsetMs(start)];
  const alignment = Math.min(spacing, DAY_MS);
  const firstTick = Math.ceil(localStart / alignment) * alignment;
  const tickCount = Math.ceil((end + getOffsetMs(end) - firstTick) / spacing);
  let localTimes = Array.from({ length: tickCount }, (_, index) => firstTick + index * spacing);
  let labelOptions = { day: "numeric", month: "short" };
  if (!step) {
    const months = localTimes.filter((localTime) => new Date(localTime).getUTCDate() === 1);
    localTimes = months.filter((_, index) => index % Math.ceil(months.length / maxTickCount) === 0);
    labelOptions = { month: "short" };
  } else if (step < 7 * DAY_MS) {
    labelOptions = step < DAY_MS ? TIME_OPTIONS : { weekday: "short", day: "numeric" };
  }
  const isMultiDay = end - start > 2 * DAY_MS;
  return localTimes.map((localTime) => [
    localTime - getOffsetMs(localTime - getOffsetMs(localTime)),
    isMultiDay && step < DAY_MS && localTime % DAY_MS === 0
      ? formatTime(localTime, "UTC", { weekday: "short", day: "numeric" })
      : formatTime(localTime, "UTC", labelOptions),
  ]);
}
