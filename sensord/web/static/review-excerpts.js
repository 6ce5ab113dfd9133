// The audio that an alert rule kept for one sensor and time range.

import { createElement, renderNote, setChildren } from "./dom.js";
import * as format from "./format.js";
import { fetchReviewJson, renderWithToken, requestReview } from "./review-api.js";

const PREDECESSOR_MARGIN_MS = 6000; // Includes the segment before the first match.

// `toMs` is null for an open alert.
export function renderExcerpts(sensorId, fromMs, toMs, timezone, signal) {
  const container = createElement("div", { class: "excerpts" });
  const audio = createElement("audio", { controls: true, hidden: true });
  const message = createElement("p", { class: "failure", role: "alert" });
  const timeFormatter = format.createDateFormatter(timezone, format.TIME_OPTIONS, { second: "2-digit" });
  const stopAudio = () => (audio.pause(), URL.revokeObjectURL(audio.src));

  async function playExcerpt(name, button) {
    try {
      const audioBlob = await (await requestReview(`/excerpts/${name}/audio`, { signal })).blob();
      stopAudio();
      [audio.src, audio.hidden] = [URL.createObjectURL(audioBlob), false];
      for (const other of button.parentElement.children) other.ariaPressed = other === button;
      setChildren(message);
      audio.play().catch(() => {});
    } catch (error) {
      setChildren(message, error.message);
    }
  }

  const renderButton = ({ name, recorded_at: recordedAt }) =>
    createElement(
      "button",
      { "aria-pressed": "false", onclick: (event) => playExcerpt(name, event.currentTarget) },
      `▶ ${timeFormatter.format(recordedAt)}`,
    );

  signal.addEventListener("abort", stopAudio);
  renderWithToken(container, signal, async () => {
    const range = { from: Math.floor(fromMs - PREDECESSOR_MARGIN_MS), ...(toMs && { to: Math.ceil(toMs) }) };
    const excerpts = await fetchReviewJson("/excerpts", { query: { sensor_id: sensorId, ...range }, signal });
    setChildren(
      container,
      excerpts.length
        ? [createElement("div", { class: "controls" }, excerpts.map(renderButton)), audio, message]
        : renderNote("No audio is stored. A rule keeps it only with keep_audio, and without possible speech."),
    );
  });
  return container;
}
