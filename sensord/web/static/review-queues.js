// The two sources of clips for the editor. Each has these members:
//   taxonomy              {tags, parents}
//   getNextName()         the clip to open, or null
//   setCurrentName(name)  records that the clip is open
//   skipName(name)        moves on without changing the clip
//   describeProgress()
//   describeEmptyState()  [title, ...description]

import * as format from "./format.js";
import { fetchReviewJson } from "./review-api.js";

function getReviewerId() {
  // crypto.randomUUID is unavailable over plain HTTP.
  const id = sessionStorage.getItem("reviewer") ?? crypto.getRandomValues(new Uint32Array(2)).join("-");
  sessionStorage.setItem("reviewer", id);
  return id;
}

// The daemon leases each clip to one reviewer, so that concurrent reviewers get different clips.
export async function createUnlabeledQueue(signal) {
  const [reviewer, skippedNames] = [getReviewerId(), new Set()];
  let state;

  async function claimClip(current) {
    const body = { reviewer, current, skipped: [...skippedNames] };
    state = await fetchReviewJson("/claim", { method: "POST", body, signal });
    return state.name;
  }

  function describeEmptyState() {
    const { detail, next_capture_at: nextTime } = state.capture;
    const formatTime = format.createDateFormatter(undefined, format.TIME_OPTIONS).format;
    return [
      "Nothing to label",
      state.waiting_count > 0 && "Other reviewers have the remaining clips open. ",
      detail,
      nextTime && ` The next one is due at ${formatTime(nextTime)}.`,
    ];
  }

  await claimClip();
  return {
    get taxonomy() {
      return { tags: state.tags, parents: state.parents };
    },
    getNextName: () => claimClip(),
    setCurrentName: claimClip,
    skipName: (name) => (skippedNames.delete(name), skippedNames.add(name)),
    describeProgress: () => `${state.labelled_count} labelled, ${state.waiting_count} to go`,
    describeEmptyState,
  };
}

// The order is a snapshot, because a correction moves its clip to the top of the daemon's list.
export async function createLabeledQueue(firstName, onOpen, signal) {
  const { labelled, tags, parents } = await fetchReviewJson("", { signal });
  const names = labelled.includes(firstName) ? labelled : [firstName, ...labelled];
  let index = names.indexOf(firstName) - 1;

  function setCurrentName(name) {
    if (!names.includes(name)) names.splice(index, 0, name);
    index = names.indexOf(name);
    if (!signal.aborted) onOpen(name);
    return name;
  }

  return {
    taxonomy: { tags, parents },
    getNextName: () => (index + 1 < names.length ? setCurrentName(names[index + 1]) : null),
    setCurrentName,
    skipName() {},
    describeProgress: () => `${index + 1} of ${names.length} labelled`,
    describeEmptyState: () => ["No older labelled clips", "trainer retrain learns from the labelled clips."],
  };
}
