// Audio player with a seekable spectrogram.

import { setChildren, createElement } from "./dom.js";

const PALETTE = ["#0c0a24", "#3b1a6e", "#a02f6d", "#ee7144", "#fbe9a7"];
const AXIS_TICKS_HZ = [250, 1000, 2000, 4000, 8000];
const MIN_HEARD_S = 1.5;

// Calls `onHeard` once per clip, after MIN_HEARD_S of playback or at its end.
export function createClipPlayer(signal, onHeard) {
  const [canvas, playhead, axisLabels] = [
    createElement("canvas", { role: "img", "aria-label": "Spectrogram" }),
    createElement("i"),
    createElement("div"),
  ];
  const audio = createElement("audio", {
    controls: true,
    onplay: updatePlayhead,
    onseeked: updatePlayhead,
    ontimeupdate: reportHeard,
    onended: reportHeard,
    // The native controls consume clicks and keys, so they must not keep the focus that a click gives them.
    onfocus: () => audio.matches(":focus-visible") || setTimeout(() => audio.blur()),
  });
  let isHeard = false;
  const spectrogram = createElement(
    "div",
    { class: "spectrogram", onclick: seekToPointer },
    canvas,
    axisLabels,
    playhead,
  );
  // The autoplay policy may reject play() before the first user interaction.
  const playAudio = () => audio.play().catch(() => {});

  function updatePlayhead() {
    playhead.style.left = `${(100 * audio.currentTime) / audio.duration || 0}%`;
    if (!audio.paused) requestAnimationFrame(updatePlayhead);
  }

  function reportHeard() {
    if (isHeard || !(audio.ended || audio.currentTime >= MIN_HEARD_S)) return;
    isHeard = true;
    onHeard();
  }

  function seekToPointer(event) {
    const { left, width } = spectrogram.getBoundingClientRect();
    audio.currentTime = ((event.clientX - left) / width) * audio.duration || 0;
    playAudio();
  }

  function showClip(audioBlob, { bands_hz: bands, shades }) {
    stopAudio();
    isHeard = false;
    audio.src = URL.createObjectURL(audioBlob);
    drawSpectrogram(canvas, shades);
    setChildren(
      axisLabels,
      AXIS_TICKS_HZ.map((hz) => {
        const bottom = `${(100 * bands.findIndex((centerHz) => centerHz >= hz)) / bands.length}%`;
        return createElement("small", { style: { bottom } }, hz < 1000 ? `${hz} Hz` : `${hz / 1000} kHz`);
      }),
    );
    playAudio();
  }

  function stopAudio() {
    audio.pause();
    URL.revokeObjectURL(audio.src);
  }

  signal.addEventListener("abort", stopAudio);
  return {
    element: createElement("div", {}, spectrogram, audio),
    showClip,
    stopAudio,
    togglePlayback: () => (audio.paused ? playAudio() : audio.pause()),
  };
}

// `shades` has one row per mel band, in ascending frequency order.
function drawSpectrogram(canvas, shades) {
  const colorTable = createColorTable();
  [canvas.width, canvas.height] = [shades[0].length, shades.length];
  const pixels = Uint32Array.from(shades.toReversed().flat(), (shade) => colorTable[shade]);
  canvas
    .getContext("2d")
    .putImageData(new ImageData(new Uint8ClampedArray(pixels.buffer), canvas.width), 0, 0);
}

// Returns PALETTE interpolated to 256 RGBA values.
function createColorTable() {
  const context = createElement("canvas", { width: 256, height: 1 }).getContext("2d");
  const gradient = context.createLinearGradient(0, 0, 256, 0);
  PALETTE.forEach((color, index) => gradient.addColorStop(index / (PALETTE.length - 1), color));
  context.fillStyle = gradient;
  context.fillRect(0, 0, 256, 1);
  return new Uint32Array(context.getImageData(0, 0, 256, 1).data.buffer);
}
