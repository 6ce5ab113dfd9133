// Label editor: plays each clip of a queue, and saves the confirmed or corrected tags as labels.

import { createElement, renderBadge, renderCard, renderEmptyState, renderNote, setChildren } from "./dom.js";
import * as format from "./format.js";
import { createClipPlayer } from "./player.js";
import { fetchReviewJson, formatClipTime, formatTags, getPresentTags, requestReview } from "./review-api.js";
import { createTagSelector } from "./tag-selector.js";

const POLL_INTERVAL_MS = 3000;
const BLIND_NOTE = "This clip is used to judge retrained models, so the model's suggestions are hidden. ";
const KEYS_NOTE = "Select every source that you hear. Omit the fine tag if unsure.";

const undoStack = []; // Of {previous, saved} clips. It outlives a change of view.

export function renderLabelEditor(main, tabs, queue, signal) {
  const player = createClipPlayer(signal, enableConfirm);
  const tagSelector = createTagSelector(enableConfirm);
  const title = createElement("span", { class: "controls" });
  const progress = createElement("span", { id: "progress" });
  const message = createElement("p", { class: "failure", role: "alert" });
  const note = renderNote();
  let [name, clip] = [null, null]; // A clip that failed to load has a name, so that it can be deleted.
  let [loadError, revision] = [null, null];
  let isConfirmBlocked = false; // After a save or a deletion, until the next clip has been heard or edited.
  let pendingPoll = Promise.resolve();

  const createButton = (label, key, handler, className) => [
    key,
    createElement(
      "button",
      { class: className, onclick: () => runAction(handler) },
      `${label} `,
      createElement("kbd", {}, key),
    ),
  ];
  const buttons = new Map([
    createButton("Confirm", "Enter", confirmTags, "primary"),
    createButton("Play", "Space", player.togglePlayback),
    createButton("None of these", "N", tagSelector.clearTags),
    createButton("Skip", "S", () => (queue.skipName(name), openNextClip())),
    createButton("Undo", "Z", undoSave),
    createButton("Delete", "Del", deleteClip),
  ]);
  const emptyCard = createElement("div", { class: "card", hidden: true });
  const clipPanel = createElement(
    "div",
    { class: "stack", id: "clip", hidden: true },
    renderCard(title, null, player.element),
    renderCard("What do you hear?", null, note, tagSelector.element),
  );
  // The message is in the sticky toolbar, so it is visible at any scroll position.
  const toolbar = createElement(
    "div",
    { class: "review-toolbar" },
    createElement("span", { class: "controls" }, [...buttons.values()]),
    progress,
    message,
  );

  async function runAction(handler) {
    if (main.ariaBusy) return;
    main.ariaBusy = true;
    await pendingPoll; // Otherwise a late renewal could replace the claim that `handler` makes.
    setChildren(message);
    try {
      await handler();
    } catch (error) {
      setChildren(message, error.message);
    }
    if (signal.aborted) return;
    renderState();
    main.ariaBusy = null;
  }

  async function openNextClip() {
    [name, clip] = [null, null];
    await openClip(await queue.getNextName());
  }

  // `draftTags` replaces the stored labels and the suggestions as the initial selection.
  async function openClip(clipName, draftTags) {
    [name, clip, loadError, revision] = [clipName, null, null, null];
    if (!name) return;
    try {
      const metadata = await fetchReviewJson(`/${encodeURIComponent(name)}`, { signal });
      revision = metadata.revision;
      const [audioBlob, spectrogram] = await Promise.all([
        requestReview(`/${name}/audio`, { signal }).then((response) => response.blob()),
        fetchReviewJson(`/${name}/spectrogram`, { signal }),
      ]);
      clip = metadata;
      player.showClip(audioBlob, spectrogram);
      tagSelector.showClip(queue.taxonomy, clip, draftTags ?? getPresentTags(clip) ?? clip.suggested);
    } catch (error) {
      loadError = error;
    }
  }

  function enableConfirm() {
    if (!clip) return; // The previous clip keeps playing while the next one loads.
    isConfirmBlocked = false;
    if (!main.ariaBusy) renderState();
  }

  function renderState() {
    setChildren(progress, queue.describeProgress());
    [clipPanel.hidden, emptyCard.hidden] = [!clip, Boolean(clip)];
    const isEnabled = { Enter: clip && !isConfirmBlocked, S: name, Del: name, Z: undoStack.length };
    buttons.forEach((button, key) => (button.disabled = !(key in isEnabled ? isEnabled[key] : clip)));
    if (clip) {
      clipPanel.dataset.name = name;
      setChildren(title, describeClip(clip, tagSelector.getSelectedTags()));
      return setChildren(note, clip.blind && BLIND_NOTE, KEYS_NOTE);
    }
    player.stopAudio();
    const description = name ? ["This clip cannot be played", loadError?.message] : queue.describeEmptyState();
    const emptyState = renderEmptyState(...description);
    if (emptyState.textContent !== emptyCard.textContent) setChildren(emptyCard, emptyState);
  }

  const putLabels = (clipName, body) =>
    fetchReviewJson(`/${clipName}/labels`, { method: "PUT", body, signal });

  // Shows the other reviewer's labels, so that another Confirm cannot replace them unseen.
  async function showConflict(clipName, outcome) {
    await openClip(await queue.setCurrentName(clipName));
    const change = clip?.labels ? `labelled this clip: ${formatTags(getPresentTags(clip))}` : "changed this clip";
    isConfirmBlocked = true;
    setChildren(message, `Another reviewer ${change}. ${outcome}`);
  }

  async function confirmTags() {
    const present = tagSelector.getSelectedTags();
    try {
      undoStack.push({ previous: clip, saved: await putLabels(name, { present, revision }) });
    } catch (error) {
      if (error.status === 409) return showConflict(name, `Your labels (${formatTags(present)}) were not saved.`);
      setChildren(message, `Not saved. ${error.message}`);
      if (error.status !== 404) return;
    }
    isConfirmBlocked = true;
    await openNextClip();
  }

  async function undoSave() {
    const { previous, saved } = undoStack.at(-1);
    const present = getPresentTags(previous);
    const unknown = present ? queue.taxonomy.tags.filter((tag) => !(tag in previous.labels)) : [];
    try {
      await putLabels(saved.name, { present, unknown, revision: saved.revision });
    } catch (error) {
      if (![404, 409].includes(error.status)) throw error;
      undoStack.pop();
      if (error.status === 409) return showConflict(saved.name, "Nothing was undone.");
      setChildren(message, "A clip that you labelled has since been deleted.");
      return undoStack.length && undoSave();
    }
    undoStack.pop();
    isConfirmBlocked = false;
    await openClip(await queue.setCurrentName(saved.name), present ?? getPresentTags(saved));
  }

  async function deleteClip() {
    if (!confirm("Permanently delete this clip?")) return;
    try {
      const query = revision ? { revision } : {};
      await requestReview(`/${encodeURIComponent(name)}`, { method: "DELETE", query, signal });
    } catch (error) {
      if (error.status !== 409) throw error;
      return showConflict(name, "It was not deleted.");
    }
    undoStack.splice(0, Infinity, ...undoStack.filter(({ saved }) => saved.name !== name));
    isConfirmBlocked = true; // Enter also accepts the dialog, so a second Enter must not save the next clip.
    await openNextClip();
  }

  // Renews the claim on the open clip, or opens a newly captured one.
  function pollQueue() {
    if (main.ariaBusy) return;
    pendingPoll = pendingPoll.then(async () => {
      try {
        if (name) await queue.setCurrentName(name);
        else await openNextClip();
        if (!name) setChildren(message);
      } catch (error) {
        if (!name) setChildren(message, error.message);
      }
      if (!signal.aborted) renderState();
    });
  }

  function onkeydown(event) {
    const key = { " ": "Space", Delete: "Del", Enter: "Enter" }[event.key] ?? event.key.toUpperCase();
    // On a control with keyboard focus, Enter and Space keep their default behavior.
    const isNative = key.length > 1 && event.target.matches(":is(a, button, audio):focus-visible");
    if (isNative || event.altKey || ((event.ctrlKey || event.metaKey) && key !== "Z")) return;
    if (!event.repeat) buttons.get(key)?.click();
    if (buttons.has(key) || (clip && !main.ariaBusy && tagSelector.handleKey(event))) event.preventDefault();
  }

  const pollTimer = setInterval(pollQueue, POLL_INTERVAL_MS);
  signal.addEventListener("abort", () => (clearInterval(pollTimer), (main.ariaBusy = null)));
  addEventListener("keydown", onkeydown, { signal, capture: true });
  // Remove focus after a mouse click, so that the next Enter does not activate the same button.
  addEventListener("click", (event) => event.detail && document.activeElement.blur(), { signal });
  document.activeElement.blur();
  setChildren(main, tabs, toolbar, clipPanel, emptyCard);
  runAction(openNextClip);
}

function describeClip(clip, selectedTags) {
  const storedTags = getPresentTags(clip);
  const isStored = storedTags?.length === selectedTags.length && storedTags.every((t) => selectedTags.includes(t));
  const reason = clip.doubt ? `Unsure of: ${format.formatTagName(clip.doubt)}` : "Picked at random";
  return [
    `Sensor ${clip.sensor_id}, ${formatClipTime(clip.recorded_at, clip.timezone)}`,
    renderBadge(clip.blind ? "No suggestions" : reason),
    isStored ? renderBadge("Labelled", "good") : renderBadge(storedTags ? "Changed, not saved" : "Not labelled", "warning"),
  ];
}
