// Toggle buttons, with keyboard shortcuts, for the tags of the clip under review.

import { createElement, setChildren } from "./dom.js";
import * as format from "./format.js";

const COARSE_KEYS = [..."1234567890ADFGHJKL"];
const FINE_KEYS = [..."QWERTYUIOP"];

// Calls `onChange` after each edit by the user.
export function createTagSelector(onChange) {
  const element = createElement("div", { class: "tag-selector" });
  let [allTags, coarseTags, parentByTag, buttons] = [[], [], new Map(), new Map()];
  // FINE_KEYS select among the fine tags of `activeParent`, the most recently toggled coarse tag.
  let [presentTags, activeParent, probabilities] = [new Set(), null, {}];
  const getChildTags = (parent) => allTags.filter((tag) => parentByTag.get(tag) === parent);

  // `parents[i]` is the index in `tags` of the parent of fine tag i.
  function setTaxonomy({ tags, parents }) {
    [allTags, coarseTags] = [tags, tags.filter(format.isCoarse)];
    parentByTag = new Map(parents.map((parent, index) => [tags[coarseTags.length + index], tags[parent]]));
    buttons = new Map(tags.map((tag) => [tag, renderTagButton(tag)]));
    const getButton = (tag) => buttons.get(tag);
    const rows = coarseTags.map((tag) => [
      getButton(tag),
      createElement("span", {}, getChildTags(tag).map(getButton)),
    ]);
    setChildren(element, rows);
  }

  function renderTagButton(tag) {
    const style = { "--color": format.getTagColor(parentByTag.get(tag) ?? tag) };
    const parts = [
      createElement("kbd"),
      createElement("span", {}, format.formatTagName(tag)),
      createElement("small", { title: "The model's probability" }),
    ];
    return createElement("button", { "data-tag": tag, style, onclick: () => toggleTag(tag) }, parts);
  }

  function toggleTag(tag) {
    activeParent = parentByTag.get(tag) ?? tag;
    if (presentTags.delete(tag)) getChildTags(tag).forEach((child) => presentTags.delete(child));
    else presentTags.add(tag).add(activeParent);
    updateButtons();
    onChange();
  }

  function updateButtons() {
    for (const [tag, button] of buttons) {
      const [shortcut, , probability] = button.children;
      shortcut.textContent =
        COARSE_KEYS[coarseTags.indexOf(tag)] ?? FINE_KEYS[getChildTags(activeParent).indexOf(tag)] ?? "";
      shortcut.hidden = !shortcut.textContent;
      probability.textContent = format.isCoarse(tag) ? (probabilities[tag]?.toFixed(2) ?? "") : "";
      button.ariaPressed = presentTags.has(tag);
    }
  }

  function showClip(taxonomy, clip, selectedTags) {
    if (taxonomy.tags.join() !== allTags.join()) setTaxonomy(taxonomy);
    presentTags = new Set(selectedTags.filter((tag) => buttons.has(tag)));
    [activeParent, probabilities] = [
      coarseTags.find((tag) => presentTags.has(tag)) ?? null,
      clip.probabilities,
    ];
    presentTags.forEach((tag) => presentTags.add(parentByTag.get(tag) ?? tag));
    updateButtons();
  }

  // Match digits by physical key (`code`), because some keyboard layouts require Shift for them.
  function handleKey({ key, code }) {
    const character = code.match(/^(?:Digit|Numpad)(\d)$/)?.[1] ?? key.toUpperCase();
    const tag =
      coarseTags[COARSE_KEYS.indexOf(character)] ?? getChildTags(activeParent)[FINE_KEYS.indexOf(character)];
    if (tag) toggleTag(tag);
    return Boolean(tag);
  }

  const clearTags = () => (presentTags.clear(), updateButtons(), onChange());
  return {
    element,
    showClip,
    handleKey,
    clearTags,
    getSelectedTags: () => [...presentTags],
  };
}
