// Leaflet map of the sensors, with clusters. Its position is the `map` parameter of the view state.

import { createElement, renderButton, renderEmptyState, setChildren, updateChildren } from "./dom.js";
import * as format from "./format.js";
import { getPath, getViewState, onViewStateChange, setViewState } from "./view-state.js";

const { L } = window;
const MAX_ZOOM = 19;
const FIT_OPTIONS = { paddingTopLeft: [45, 70], paddingBottomRight: [60, 45], maxZoom: 17, animate: false };
const MARKER_SIZE_PX = 34;
const MAX_NAMED_MARKER_COUNT = 20;
// A smaller movement is GPS noise. Moving a marker closes an expanded cluster and drops its focus.
const MIN_MOVEMENT_M = 10;
// The initial view omits sensors this many times further from the median than three quarters of them are.
const OUTLIER_FACTOR = 8;
const MIN_OUTLIER_DISTANCE_M = 5000;

// Leaflet's TileLayer cancels requests with a data: URL, which the content security policy blocks.
const TileLayer = L.GridLayer.extend({
  createTile(coordinates, done) {
    const tile = createElement("img", {
      alt: "",
      onload: () => done(null, tile),
      onerror: () => done(true, tile),
    });
    tile.src = this.options.template.replace(/\{([xyz])\}/g, (_, axis) => coordinates[axis]);
    return tile;
  },
});

// Returns { render(container, sensors, alertingIds, site), showSensor(sensorId) }.
export function createSensorMap(signal) {
  const [canvas, overlay] = [
    createElement("div", { "aria-label": "Map of the sensors" }),
    createElement("div"),
  ];
  const element = createElement("div", { class: "map" }, canvas, overlay);
  const [markersById, pagePath] = [new Map(), getPath()];
  let [map, clusters, tiles, appliedPosition, isApplyingPosition] = [];

  function initializeMap() {
    // Animations are off, because their timers fail if the page removes the map while they run.
    const options = {
      zoomAnimation: false,
      fadeAnimation: false,
      inertia: false,
      zoomSnap: 0.25,
      worldCopyJump: true,
    };
    map = L.map(canvas, { ...options, maxZoom: MAX_ZOOM, zoomControl: false, attributionControl: false });
    L.control.scale({ imperial: false }).addTo(map);
    clusters = L.markerClusterGroup({
      animate: false,
      maxClusterRadius: MARKER_SIZE_PX + 22,
      showCoverageOnHover: false,
      spiderfyDistanceMultiplier: 1.8,
      iconCreateFunction: (cluster) => createIcon(renderCluster(cluster.getAllChildMarkers())),
    });
    // The plugin handles only clicks on a cluster.
    clusters.on("clusterkeypress", (event) => {
      if (event.originalEvent.key !== "Enter") return;
      canvas.focus();
      clusters.fire("click", { layer: event.layer });
    });
    map.on("moveend", storePosition);
    onViewStateChange(signal, applyPosition);
    signal.addEventListener("abort", () => map.remove());
  }

  function storePosition() {
    if (!isApplyingPosition && !signal.aborted && getPath() === pagePath) {
      const { lat, lng } = map.getCenter().wrap();
      appliedPosition = [map.getZoom(), lat.toFixed(6), lng.toFixed(6)].join("_");
      setViewState({ map: appliedPosition }, { replace: true });
    }
    renderOverlay();
  }

  // Without a position in the view state, the map shows the main group of sensors.
  function applyPosition() {
    const position = getViewState().get("map");
    if (position === appliedPosition || getPath() !== pagePath) return;
    const [zoom, ...center] = (position ?? "").split("_").map(Number);
    [appliedPosition, isApplyingPosition] = [position, true];
    if (center.length === 2 && [zoom, ...center].every(Number.isFinite))
      map.setView(center, zoom, { animate: false });
    else if (markersById.size) map.fitBounds(omitOutliers(listPositions()), FIT_OPTIONS);
    else map.setView([0, 0], 1);
    isApplyingPosition = false;
  }

  const listPositions = () => [...markersById.values()].map((marker) => marker.getLatLng());
  const showAllSensors = () => map.fitBounds(listPositions(), FIT_OPTIONS);

  function renderOverlay() {
    const bounds = map.getBounds();
    const outsideCount = listPositions().filter((position) => !bounds.contains(position)).length;
    element.classList.toggle("named", markersById.size - outsideCount <= MAX_NAMED_MARKER_COUNT);
    const controls = [
      createElement(
        "div",
        { class: "map-controls" },
        renderButton("+", () => map.zoomIn(), { label: "Zoom in" }),
        renderButton("−", () => map.zoomOut(), { label: "Zoom out" }),
      ),
      outsideCount > 0 &&
        createElement(
          "button",
          { class: "show-all", onclick: showAllSensors },
          `Show ${outsideCount} outside this view`,
        ),
      tiles && createElement("small", { class: "attribution" }, tiles.options.attributionText),
    ];
    const emptyText = "Give each sensor a latitude and longitude, in its messages or in the settings.";
    canvas.classList.toggle("unused", !markersById.size);
    updateChildren(overlay, markersById.size ? controls : renderEmptyState("No positions", emptyText));
  }

  function updateMarkers(sensors, alertingIds) {
    const [removedIds, addedMarkers] = [new Set(markersById.keys()), []];
    for (const sensor of sensors.filter(({ latitude }) => latitude != null)) {
      const position = L.latLng(sensor.latitude, sensor.longitude);
      let marker = markersById.get(sensor.sensor_id);
      if (!marker) {
        marker = createMarker(position, sensor.sensor_id);
        markersById.set(sensor.sensor_id, marker);
        addedMarkers.push(marker);
      } else if (position.distanceTo(marker.getLatLng()) > MIN_MOVEMENT_M) {
        marker.setLatLng(position);
      }
      Object.assign(marker, { sensor, isAlerting: alertingIds.has(sensor.sensor_id) });
      if (marker.getElement()) renderMarker(marker);
      removedIds.delete(sensor.sensor_id);
    }
    for (const sensorId of removedIds) {
      clusters.removeLayer(markersById.get(sensorId));
      markersById.delete(sensorId);
    }
    // Fit the view again if the first positions arrive late, or if a sensor is added to an unmoved map.
    if (addedMarkers.length && appliedPosition === null) appliedPosition = undefined;
    applyPosition();
    clusters.addTo(map);
    if (addedMarkers.length) clusters.addLayers(addedMarkers);
    if (addedMarkers.length < markersById.size) clusters.refreshClusters();
  }

  function render(container, sensors, alertingIds, site) {
    if (!container.contains(element)) setChildren(container, element);
    if (!map) initializeMap();
    updateMarkers(sensors, alertingIds);
    if (site?.map_tiles && !tiles)
      tiles = new TileLayer({ template: site.map_tiles, attributionText: site.map_attribution }).addTo(map);
    renderOverlay();
  }

  function showSensor(sensorId) {
    const marker = markersById.get(sensorId);
    const zoom = Math.max(map.getZoom(), FIT_OPTIONS.maxZoom);
    setViewState({ map: [zoom, marker.getLatLng().lat, marker.getLatLng().lng].join("_") });
    element.scrollIntoView({ block: "center" });
    // A sensor at the same position as others stays in a cluster at every zoom, so expand that cluster.
    if (!marker.getElement()) map.setView(marker.getLatLng(), MAX_ZOOM, { animate: false });
    if (!marker.getElement()) clusters.getVisibleParent(marker).spiderfy();
    marker.getElement().focus({ preventScroll: true });
  }

  return { render, showSensor };
}

const createIcon = (content) =>
  L.divIcon({ html: content, className: "marker", iconSize: [MARKER_SIZE_PX, MARKER_SIZE_PX] });

function createMarker(position, sensorId) {
  const marker = L.marker(position, { icon: createIcon(createElement("div")), riseOnHover: true });
  marker.on("add", () => renderMarker(marker));
  marker.on("click keypress", ({ type, originalEvent }) => {
    if (type === "click" || originalEvent.key === "Enter") location.hash = format.getSensorUrl(sensorId);
  });
  return marker;
}

function renderMarker(marker) {
  const { sensor, isAlerting } = marker;
  const [level, name] = [format.getCurrentLevel(sensor), format.getSensorName(sensor)];
  const description = [
    name,
    ...describeLevel(sensor),
    ...format.getFaultLabels(sensor),
    isAlerting && "Open alert",
  ];
  marker.getElement().title = marker.getElement().ariaLabel = description.filter(Boolean).join(". ");
  updateChildren(
    marker.getElement().firstChild,
    renderDot(sensor, isAlerting, format.formatDecibels(level, 0)),
    createElement("span", { class: "name" }, name),
  );
}

// A cluster shows its loudest sensor's level, and its sensor count.
function renderCluster(markers) {
  const [loudest] = markers.map((marker) => marker.sensor).sort(format.compareByLevel);
  const label = [format.formatCount(markers.length, "sensor"), describeLevel(loudest)[0]]
    .filter(Boolean)
    .join(", up to ");
  return createElement(
    "div",
    { class: "cluster", role: "img", "aria-label": label, title: label },
    renderDot(
      loudest,
      markers.some((marker) => marker.isAlerting),
      format.formatDecibels(format.getCurrentLevel(loudest), 0),
    ),
    createElement("span", { class: "count" }, markers.length),
  );
}

function renderDot(sensor, isAlerting, text) {
  const level = format.getCurrentLevel(sensor);
  const style = level == null ? {} : format.getLevelStyle(level, format.selectScale(sensor));
  const className = ["dot", level == null && "off", isAlerting && "alerting"].filter(Boolean).join(" ");
  return createElement("span", { class: className, style }, text);
}

function describeLevel(sensor) {
  const level = format.getCurrentLevel(sensor);
  if (level == null) return [];
  const sources = sensor.present.filter(format.isCoarse).map(format.formatTagName).join(", ");
  return [format.formatLevel(level, format.selectScale(sensor)), sources];
}

function omitOutliers(positions) {
  const getQuantile = (values, fraction) =>
    values.toSorted((a, b) => a - b)[Math.floor(fraction * (values.length - 1))];
  const median = L.latLng(
    ["lat", "lng"].map((axis) =>
      getQuantile(
        positions.map((position) => position[axis]),
        0.5,
      ),
    ),
  );
  const distances = positions.map((position) => position.distanceTo(median));
  const maxDistance = Math.max(MIN_OUTLIER_DISTANCE_M, OUTLIER_FACTOR * getQuantile(distances, 0.75));
  // Two sensors have no majority.
  return positions.length > 2 ? positions.filter((_, index) => distances[index] <= maxDistance) : positions;
}
