// Overview page: summary statistics, map, alerts and sensor table.

import { getAlertLimit, renderAlertList } from "./alerts.js";
import {
  createElement,
  renderButton,
  renderControls,
  renderEmptyState,
  renderLazily,
  renderNote,
  renderPager,
  renderSection,
  renderSelect,
  renderStat,
  renderTable,
} from "./dom.js";
import * as format from "./format.js";
import { createSensorMap } from "./map.js";
import { renderResult, runPage } from "./page.js";
import { compareByName, searchSensors } from "./search.js";
import { formatAge } from "./time.js";
import { getChoice, getInteger, getViewUrl, setViewState } from "./view-state.js";

const PAGE_SIZE = 50;
const ORDERS = {
  level: { label: "Loudest first", compare: format.compareByLevel },
  faults: {
    label: "Faults first",
    compare: (a, b) => format.hasFault(b) - format.hasFault(a) || compareByName(a, b),
  },
  name: { label: "By name", compare: compareByName },
};

export function renderOverviewPage(main, signal) {
  document.title = "sensord";
  const map = createSensorMap(signal);
  runPage(main, signal, (page) => {
    const result = page.query("sensors", "sensors");
    const alertResult = page.query("alerts", "alerts", { limit: getAlertLimit(page.state) });
    if (!result.data) return renderResult(result);
    if (!result.data.sensors.length) return renderGettingStarted();
    const sensors = result.data.sensors
      .map((sensor) => ({ ...sensor, faults: format.getFaults(sensor, page.status) }))
      .sort(format.compareByLevel);
    const openAlerts = alertResult.data?.filter((alert) => alert.state === "open");
    const alertingIds = new Set(openAlerts?.map((alert) => alert.sensor_id).filter(Boolean));
    const scales = new Set(
      sensors.filter((sensor) => sensor.recorded_at).map((sensor) => format.selectScale(sensor)),
    );
    const unpositionedCount = sensors.filter((sensor) => sensor.latitude == null).length;
    return [
      renderSimulationNotice(sensors),
      createElement("div", { class: "stats card" }, renderSummaryStats(sensors, openAlerts, alertingIds)),
      createElement(
        "div",
        { class: "columns wide-left" },
        renderSection(
          "map",
          "Current levels",
          renderControls([...scales].map(format.renderLegend)),
          renderLazily(
            "map",
            [result.data, alertResult.data, page.site, page.status?.errors.length],
            (container) => map.render(container, sensors, alertingIds, page.site),
          ),
          unpositionedCount > 0 &&
            renderNote(
              createElement(
                "a",
                {
                  href: getViewUrl({ search: "no position", page: null }),
                  onclick: () => document.getElementById("sensors").scrollIntoView(),
                },
                `${format.formatCount(unpositionedCount, "sensor")} without a position`,
              ),
            ),
        ),
        renderSection(
          "alerts",
          "Alerts",
          null,
          renderResult(alertResult, (alerts) =>
            renderAlertList(page, alerts, "Rules in the settings open them."),
          ),
        ),
      ),
      renderSensorList(page.state, sensors, result.data.now, alertingIds, map.showSensor),
    ];
  });
}

const renderGettingStarted = () =>
  createElement(
    "div",
    { class: "card" },
    renderEmptyState(
      "No sensors yet",
      "A sensor appears here with its first message. To send one:",
      createElement("code", {}, "mosquitto_pub -t sensors/41/audio -q 1 -f clip.wav"),
    ),
  );

function renderSimulationNotice(sensors) {
  const simulatedCount = sensors.filter(format.isSimulated).length;
  const sensorCount = format.formatCount(sensors.length, "sensor");
  const text = ` ${simulatedCount} of ${sensorCount}: these figures are not measurements.`;
  return (
    simulatedCount > 0 && createElement("p", { class: "notice" }, format.renderSimulatedBadge(true), text)
  );
}

// `sensors` is sorted loudest first. `openAlerts` is undefined until the alerts have loaded.
function renderSummaryStats(sensors, openAlerts, alertingIds) {
  const liveSensors = sensors.filter((sensor) => format.getCurrentLevel(sensor) != null);
  const presentTags = liveSensors.flatMap((sensor) => sensor.present.filter(format.isCoarse));
  const [topTags] = [...Map.groupBy(presentTags, (key) => key).values()].sort((a, b) => b.length - a.length);
  const [loudest] = liveSensors;
  const healthyCount = sensors.filter((sensor) => !sensor.faults.length).length;
  const countWithCode = (code) => sensors.filter((sensor) => sensor.faults.includes(code)).length;
  const otherCounts = Object.entries({
    "with a fault": sensors.filter(format.hasFault).length,
    unknown: countWithCode("unknown"),
    imported: countWithCode("imported"),
  }).flatMap(([text, count]) => (count ? `${count} ${text}` : []));
  return [
    renderStat(
      "Highest level",
      loudest ? format.renderLevel(format.getCurrentLevel(loudest), format.selectScale(loudest), 0) : "–",
      loudest && `at ${loudest.label || `sensor ${loudest.sensor_id}`}`,
    ),
    renderStat(
      "Most common source",
      topTags ? format.formatTagName(topTags[0]) : "–",
      topTags && `at ${format.formatCount(topTags.length, "sensor")}`,
    ),
    renderStat(
      "Open alerts",
      openAlerts?.length ?? "–",
      alertingIds.size > 0 && `at ${format.formatCount(alertingIds.size, "sensor")}`,
    ),
    renderStat(
      "Healthy sensors",
      [
        healthyCount.toLocaleString("en"),
        createElement("em", {}, `of ${sensors.length.toLocaleString("en")}`),
      ],
      otherCounts.join(", ") || "no faults",
    ),
  ];
}

function renderSensorList(state, sensors, now, alertingIds, showOnMap) {
  const [searchText, order] = [state.get("search") ?? "", getChoice(state, "order", ORDERS, "level")];
  const matches = searchSensors(sensors, searchText, alertingIds).toSorted(ORDERS[order].compare);
  const pageCount = Math.ceil(matches.length / PAGE_SIZE);
  const pageIndex = getInteger(state, "page", pageCount) ?? 0;
  // A row with focus stays in the table even if its level moves it to another page.
  const focusedId = document.activeElement.closest("#sensors tr")?.dataset.key;
  const rows = matches
    .filter((sensor, index) => Math.floor(index / PAGE_SIZE) === pageIndex || sensor.sensor_id === focusedId)
    .map((sensor) => renderSensorRow(sensor, now, showOnMap));
  const searchInput = createElement("input", {
    type: "search",
    placeholder: "Name, source or health",
    "aria-label": "Search sensors",
    value: searchText,
    oninput: ({ currentTarget: input }) =>
      setViewState({ search: input.value, page: null }, { replace: Boolean(searchText) }),
    onkeydown(event) {
      const match = event.key === "Enter" && matches.find((sensor) => sensor.latitude != null);
      if (!match) return;
      event.preventDefault(); // Otherwise the key also activates the marker, which receives focus.
      showOnMap(match.sensor_id);
    },
  });
  const orderOptions = Object.entries(ORDERS).map(([name, { label }]) => [name, label]);
  return renderSection(
    "sensors",
    "Sensors",
    renderControls(
      searchInput,
      renderSelect("Order", orderOptions, order, (name) => setViewState({ order: name, page: null })),
    ),
    rows.length
      ? renderTable("sensors", ["Sensor", "Level", "Current sources", "Health", "Last data", "Map"], rows)
      : renderNote("No sensor matches."),
    renderPager("sensors", pageIndex, pageIndex + 1 < pageCount, (index) =>
      setViewState({ page: index || null }),
    ),
  );
}

function renderSensorRow(sensor, now, showOnMap) {
  const [level, scale, name] = [
    format.getCurrentLevel(sensor),
    format.selectScale(sensor),
    format.getSensorName(sensor),
  ];
  const cause = format.describeFault(sensor);
  const cells = [
    [
      createElement("a", { href: format.getSensorUrl(sensor.sensor_id) }, name),
      format.renderSimulatedBadge(format.isSimulated(sensor)),
    ],
    level == null
      ? "–"
      : [
          createElement(
            "span",
            { class: "level", style: format.getLevelStyle(level, scale) },
            format.formatDecibels(level, 0),
          ),
          createElement("small", {}, scale.unit),
        ],
    level != null && sensor.present.filter(format.isCoarse).map(format.renderTagChip),
    [format.renderHealthBadges(sensor), cause && createElement("small", { class: "cause" }, cause)],
    sensor.heard_at == null ? "Never" : formatAge(sensor.heard_at, now),
    sensor.latitude == null
      ? createElement("small", {}, "No position")
      : renderButton("Locate", () => showOnMap(sensor.sensor_id), { label: `Locate ${name} on the map` }),
  ];
  return { key: sensor.sensor_id, cells };
}
