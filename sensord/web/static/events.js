// The sound events of the opened hour, or else of the period.

import {
  createElement,
  renderButton,
  renderControls,
  renderNote,
  renderPager,
  renderSection,
  renderSelect,
  renderTable,
} from "./dom.js";
import * as format from "./format.js";
import { renderResult } from "./page.js";
import { formatPeriod, getHourState } from "./period.js";
import { selectScale } from "./summary.js";
import {
  DAY_OPTIONS,
  HOUR_MS,
  SECOND_OPTIONS,
  formatExactDuration,
  formatTime,
  formatTimeRange,
} from "./time.js";
import { getChoice, getInteger, getViewUrl, setViewState } from "./view-state.js";

const PAGE_SIZE = 10;
const MAX_PAGE_COUNT = 999;
const ORDERS = { loudest: "Loudest first", time: "Earliest first" };

export function renderEvents({ state, query }, sensor, period, hour) {
  const [order, tag] = [getChoice(state, "events_order", ORDERS, "loudest"), state.get("events_tag")];
  // A year's events take longer to rank than the rest of the page takes to load.
  if (!hour && period.name === "year" && !state.has("events_order"))
    return renderSection(
      "events",
      "Events",
      renderButton("List this year's events", () => setViewState({ events_order: order })),
    );
  const pageIndex = getInteger(state, "events_page", MAX_PAGE_COUNT) ?? 0;
  const range = hour ? { from: hour, to: hour + HOUR_MS } : { first: period.first, last: period.last };
  const result = query(
    "events",
    "events",
    {
      sensor_id: sensor.sensor_id,
      ...range,
      tag,
      order,
      limit: PAGE_SIZE + 1,
      offset: pageIndex * PAGE_SIZE,
    },
    hour ? 4000 : period.pollIntervalMs,
  );
  const tags = format.sortTags(new Set([...Object.keys(sensor.thresholds ?? {}), tag].filter(Boolean)));
  const select = (name) => (value) => setViewState({ [name]: value, events_page: null });

  function renderEventRow(event) {
    const scale = selectScale([event], state.get("scale") === "dbfs");
    const seconds = (event.ended_at - event.started_at) / 1000;
    return {
      key: `${event.tag} ${event.started_at}`,
      cells: [
        createElement(
          "a",
          { href: getViewUrl(getHourState(event.started_at, sensor.timezone)) },
          formatTime(event.started_at, sensor.timezone, DAY_OPTIONS, SECOND_OPTIONS),
        ),
        format.renderTagChip(event.tag),
        formatExactDuration(seconds),
        ...["laeq", "lamax", "sel"].map((name) => format.formatLevel(event[name + scale.suffix], scale)),
        event.probability.toFixed(2),
      ],
    };
  }

  const headings = ["Start", "Source", "Duration", "LAeq", "LAmax", "SEL", "Probability"];
  const rangeText = hour ? formatTimeRange(hour, hour + HOUR_MS, sensor.timezone) : formatPeriod(period);
  return renderSection(
    "events",
    ["Events ", createElement("small", {}, rangeText)],
    renderControls(
      renderSelect(
        "Event source",
        [["", "All sources"], ...tags.map((key) => [key, format.formatTagOption(key)])],
        tag ?? "",
        select("events_tag"),
      ),
      renderSelect("Event order", Object.entries(ORDERS), order, select("events_order")),
    ),
    renderResult(result, (events) =>
      events.length
        ? renderTable("events stacked", headings, events.slice(0, PAGE_SIZE).map(renderEventRow))
        : renderNote("No stored events match."),
    ),
    renderPager("events", pageIndex, result.data?.length > PAGE_SIZE, (index) =>
      setViewState({ events_page: index || null }),
    ),
  );
}
