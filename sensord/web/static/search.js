// Sensor search, which ignores case, accents and word order.

import * as format from "./format.js";

// Letters that Unicode does not decompose into a base letter and an accent.
const LETTER_REPLACEMENTS = {
  ø: "o",
  ł: "l",
  đ: "d",
  ð: "d",
  ħ: "h",
  ı: "i",
  ß: "ss",
  æ: "ae",
  œ: "oe",
  þ: "th",
};

const normalizeText = (text) =>
  text
    .normalize("NFKD")
    .toLowerCase()
    .replace(/\p{M}/gu, "")
    .replace(/[^ -~]/g, (letter) => LETTER_REPLACEMENTS[letter] ?? letter);

// Returns the sensors that match every word, by id, label or source, or by the start of a word of their state.
export function searchSensors(sensors, searchText, alertingIds = new Set()) {
  const words = normalizeText(searchText)
    .split(/[\s,]+/)
    .filter(Boolean);
  if (!words.length) return sensors;
  return sensors.filter((sensor) => {
    const sources = format.getCurrentLevel(sensor) == null ? [] : sensor.present.map(format.formatTagName);
    const states = [
      ...(sensor.faults.length ? [...sensor.faults, ...format.getFaultLabels(sensor)] : ["ok healthy"]),
      format.hasFault(sensor) ? "fault" : "",
      sensor.latitude == null ? "no position" : "",
      alertingIds.has(sensor.sensor_id) ? "open alert" : "",
    ];
    const text = normalizeText([sensor.sensor_id, sensor.label, ...sources].join(" "));
    const stateText = normalizeText(` ${states.join(" ")}`);
    return words.every((word) => text.includes(word) || stateText.includes(` ${word}`));
  });
}

let nameCollator; // Created on first use, because it loads collation data.

export const compareByName = (a, b) =>
  (nameCollator ??= new Intl.Collator("en", { numeric: true })).compare(
    format.getSensorName(a),
    format.getSensorName(b),
  );
