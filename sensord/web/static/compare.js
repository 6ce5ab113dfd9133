// Comparison page: the levels of several sensors over one calendar period.

import { PLOT_TOP, buildStepPath, createTimePlot, renderChart, renderLegendItem } from "./chart.js";
import {
  createElement,
  createSvgElement,
  renderButton,
  renderEmptyState,
  renderNote,
  renderSection,
  renderTable,
} from "./dom.js";
import * as format from "./format.js";
import { renderResult, runPage } from "./page.js";
import { formatPeriod, getPeriod, renderPeriodPicker } from "./period.js";
import { compareByName, searchSensors } from "./search.js";
import { computeCoverage, findMainSource } from "./summary.js";
import { getLocalDate } from "./time.js";
import { formatStep } from "./timeline.js";
import { setViewState } from "./view-state.js";

// The Okabe-Ito palette, which remains distinct with color vision deficiencies.
const LINE_COLORS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];
const MAX_SUGGESTION_COUNT = 12;
const PLOT_HEIGHT = 240;

export function renderComparePage(main, signal) {
  document.title = "Compare · sensord";
  runPage(main, signal, ({ state, query }) => {
    const result = query("sensors", "sensors", {}, 30_000);
    if (!result.data) return renderResult(result);
    const sensors = result.data.sensors.filter((sensor) => sensor.heard_at != null).sort(compareByName);
    const selected = [...new Set(state.getAll("id"))]
      .flatMap((sensorId) => sensors.filter((sensor) => sensor.sensor_id === sensorId))
      .slice(0, LINE_COLORS.length);
    const period = getPeriod(
      state,
      getLocalDate(result.data.now, (selected[0] ?? sensors[0])?.timezone ?? "UTC"),
    );
    const lines = selected.map((sensor, index) => {
      const parameters = {
        sensor_id: sensor.sensor_id,
        first: period.first,
        last: period.last,
        step: period.step,
      };
      const historyResult = query(
        `history ${sensor.sensor_id}`,
        "history",
        parameters,
        5 * period.pollIntervalMs,
      );
      return { sensor, color: LINE_COLORS[index], ...historyResult };
    });
    const comparison = {
      data: lines.every((line) => line.data) && lines,
      error: lines.find((line) => line.error)?.error,
      isLoading: lines.some((line) => line.isLoading),
    };
    return [
      renderSensorPicker(sensors, selected, state.get("search") ?? ""),
      renderSection(
        "comparison",
        formatPeriod(period),
        renderPeriodPicker(period),
        lines.length
          ? renderResult(comparison, () => renderComparison(lines, period))
          : renderEmptyState(
              "No sensors selected",
              `Add up to ${LINE_COLORS.length} sensors to compare their levels.`,
            ),
      ),
    ];
  });
}

function renderSensorPicker(sensors, selected, searchText) {
  const selectedIds = selected.map((sensor) => sensor.sensor_id);
  const matches = searchSensors(sensors, searchText).filter((sensor) => !selected.includes(sensor));
  function renderToggle(sensor) {
    const isPressed = selected.includes(sensor);
    const id = isPressed
      ? selectedIds.filter((other) => other !== sensor.sensor_id)
      : [...selectedIds, sensor.sensor_id];
    const isDisabled = !isPressed && selected.length === LINE_COLORS.length;
    const button = renderButton(format.getSensorName(sensor), () => setViewState({ id }), {
      isPressed,
      isDisabled,
    });
    button.dataset.key = sensor.sensor_id;
    return button;
  }
  const hiddenCount = matches.length - MAX_SUGGESTION_COUNT;
  return renderSection(
    "picker",
    "Sensors to compare",
    createElement("input", {
      type: "search",
      placeholder: "Name, source or health",
      "aria-label": "Search sensors",
      value: searchText,
      oninput: ({ currentTarget: input }) => setViewState({ search: input.value }, { replace: true }),
    }),
    createElement(
      "div",
      { class: "toggles" },
      [...selected, ...matches.slice(0, MAX_SUGGESTION_COUNT)].sort(compareByName).map(renderToggle),
    ),
    hiddenCount > 0 && renderNote(`Search to find the other ${format.formatCount(hiddenCount, "sensor")}.`),
  );
}

function renderComparison(lines, period) {
  const linesByScale = Map.groupBy(
    lines.filter((line) => line.data.total.covered_s),
    (line) => format.selectScale(line.data.total),
  );
  const hasSeveralZones = new Set(lines.map((line) => line.data.timezone)).size > 1;
  const headings = ["Sensor", "LAeq", "LAmax", "Lden", "Lnight", "Main source", "Coverage"];
  return [
    [...linesByScale].map(([scale, scaleLines]) =>
      renderChart(scale.unit, [...lines.map((line) => line.data)], (width) =>
        buildLineChart(scaleLines, { width, scale, timeZone: lines[0].data.timezone }),
      ),
    ),
    renderTable(
      "comparison stacked",
      headings,
      lines.map((line) => renderSensorRow(line, period)),
    ),
    linesByScale.has(format.UNCALIBRATED) &&
      renderNote("Levels in dBFS depend on each microphone's gain, so only their changes are comparable."),
    hasSeveralZones &&
      renderNote(
        `Each sensor's period is in its own time zone. The time axis is in ${lines[0].data.timezone}.`,
      ),
  ];
}

function renderSensorRow({ sensor, color, data: history }, period) {
  const { total, period_levels: periodLevels } = history;
  const [scale, source] = [format.selectScale(total), findMainSource(history.sources)];
  const periodScale = periodLevels?.calibrated ? format.CALIBRATED : format.UNCALIBRATED;
  const url = format.getSensorUrl(sensor.sensor_id, { period: period.name, date: period.date });
  const cells = [
    [
      createElement(
        "a",
        { class: "chip", href: url, style: { "--color": color } },
        format.getSensorName(sensor),
      ),
      format.renderSimulatedBadge(total.simulated),
    ],
    ...[total[scale.laeq], total[scale.lamax]].map((level) => format.formatLevel(level, scale)),
    ...[periodLevels?.lden, periodLevels?.lnight].map((level) => format.formatLevel(level, periodScale)),
    source ? format.formatTagName(source.tag) : "–",
    format.formatPercent(computeCoverage(total, scale, history.from, history.until)),
  ];
  return { key: sensor.sensor_id, cells };
}

// Returns a specification for `renderChart`, with one step line of LAeq per sensor.
function buildLineChart(lines, { width, scale, timeZone }) {
  const histories = lines.map((line) => line.data);
  const [start, end] = [
    Math.min(...histories.map(({ from }) => from)),
    Math.max(...histories.map(({ to }) => to)),
  ];
  const now = Math.max(...histories.map(({ until }) => until));
  const levels = histories.flatMap(({ series }) => series.flatMap((point) => point[scale.laeq] ?? []));
  const gridBottom = PLOT_TOP + PLOT_HEIGHT;
  const { scaleX, scaleY, grid } = createTimePlot({
    start,
    end,
    now,
    timeZone,
    levels,
    left: 30,
    width,
    plotHeight: PLOT_HEIGHT,
    gridBottom,
  });
  const stepsByLine = histories.map(({ series, to }) =>
    series.map(({ time, [scale.laeq]: level }, index) => {
      const stepEnd = series[index + 1]?.time ?? to;
      return { key: time, end: stepEnd, level, x: scaleX(time), width: scaleX(stepEnd) - scaleX(time) };
    }),
  );
  const renderLine = (steps, index) =>
    createSvgElement("path", {
      class: "line",
      stroke: lines[index].color,
      d: buildStepPath(
        steps.filter(({ level }) => level != null).map((step) => ({ ...step, y: scaleY(step.level) })),
      ),
    });
  function describeLine({ sensor }, index, cell) {
    const midpoint = (cell.key + cell.end) / 2;
    const step = stepsByLine[index].find(
      (candidate) => candidate.key <= midpoint && midpoint < candidate.end,
    );
    return `${format.getSensorName(sensor)} ${format.formatLevel(step?.level, scale)}`;
  }
  return {
    label: `LAeq of each sensor in ${scale.unit}`,
    height: gridBottom + 22,
    shapes: [grid, stepsByLine.map(renderLine)],
    cells: stepsByLine[0].map((step) => ({ ...step, y: PLOT_TOP, height: PLOT_HEIGHT })),
    describeCell: (cell) => [
      formatStep(cell.key, cell.end, timeZone),
      ...lines.map((line, index) => describeLine(line, index, cell)),
    ],
    legend: [
      `LAeq, ${scale.unit}`,
      lines.map(({ sensor, color }) =>
        renderLegendItem("mean", format.getSensorName(sensor), { background: color }),
      ),
    ],
  };
}
