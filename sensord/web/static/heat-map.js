// Heat map of the level, or of one source's presence, by hour and weekday.

import { createSvgElement } from "./dom.js";
import * as format from "./format.js";

const WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"];
const [LEFT, TOP] = [32, 18];
const MIN_LABELED_CELL_PX = 22;

const formatHour = (hour) => String(hour).padStart(2, "0");

// Returns a specification for `renderChart`. `week` is 7 lists of 24 points, and `tag` is null for the level.
export function buildHeatMap(week, { width, scale, tag }) {
  const cellWidth = (width - LEFT) / 24;
  const hasLabels = cellWidth >= MIN_LABELED_CELL_PX;
  const cellHeight = hasLabels ? 32 : 24;
  const cells = week.flatMap((points, day) =>
    points.map((point, hour) => ({
      key: `${WEEKDAYS[day]} ${formatHour(hour)}:00`,
      point,
      value: tag ? format.flattenTags(point.present)[tag] : point[scale.laeq],
      ...{
        x: LEFT + hour * cellWidth,
        y: TOP + day * cellHeight,
        width: cellWidth - 1.5,
        height: cellHeight - 1.5,
      },
    })),
  );

  function renderCell({ value, x, y, width, height }) {
    const renderRect = (attributes) =>
      createSvgElement("rect", { x, y, width, height, rx: 2, ...attributes });
    if (value == null) return renderRect({ class: "gap" });
    const { background, color = "var(--text)" } = tag
      ? { background: `color-mix(in oklab, var(--track), ${format.getTagColor(tag)} ${100 * value}%)` }
      : format.getLevelStyle(value, scale);
    return [
      renderRect({ class: "cell", style: { fill: background } }),
      hasLabels &&
        createSvgElement(
          "text",
          { class: "value", x: x + width / 2, y: y + height / 2 + 4, style: { fill: color } },
          format.formatDecibels(tag ? 100 * value : value, 0),
        ),
    ];
  }

  function describeValue({ value, point }) {
    if (!point.covered_s) return "No audio";
    if (value == null) return tag ? "The model had no such tag" : "Not calibrated";
    return tag
      ? `Detected ${format.formatPercent(value)} of the time`
      : `LAeq ${format.formatLevel(value, scale)}`;
  }

  return {
    label: "Heat map by hour and weekday",
    height: TOP + 7 * cellHeight,
    cells,
    columnCount: 24,
    shapes: [
      [0, 3, 6, 9, 12, 15, 18, 21].map((hour) =>
        createSvgElement("text", { x: LEFT + hour * cellWidth, y: 12 }, formatHour(hour)),
      ),
      WEEKDAYS.map((name, day) => createSvgElement("text", { y: TOP + (day + 0.5) * cellHeight + 3 }, name)),
      cells.map(renderCell),
    ],
    describeCell: (cell) => [cell.key, describeValue(cell)],
    legend: tag ? "Percent of the time that it was detected." : format.renderLegend(scale),
  };
}
