// Requests with the review token, and the form that asks for it.

import { sendRequest } from "./api.js";
import { createElement, renderEmptyState, setChildren } from "./dom.js";
import * as format from "./format.js";

const TOKEN_KEY = "review-token";

export function requestReview(path, { body, ...options } = {}) {
  const token = encodeURIComponent(sessionStorage.getItem(TOKEN_KEY) ?? "");
  return sendRequest(`review${path}`, {
    ...options,
    body: body && JSON.stringify(body),
    headers: { "X-Review-Token": token, "Content-Type": "application/json" },
  });
}

export const fetchReviewJson = async (path, options) => (await requestReview(path, options)).json();

// Calls `render`. If it fails, fills `container` with the cause, or with a sign-in form that retries.
export async function renderWithToken(container, signal, render) {
  try {
    await render();
  } catch (error) {
    if (signal.aborted) return;
    const retry = () => renderWithToken(container, signal, render);
    const content =
      error.status === 403
        ? renderSignInForm(error, retry)
        : renderEmptyState(
            error.status === 501 ? "Listening is off" : "Listening is unavailable",
            error.message,
            error.status !== 501 && createElement("button", { class: "more", onclick: retry }, "Retry"),
          );
    setChildren(container, createElement("div", { class: "card" }, content));
    container.querySelector("input")?.focus();
  }
}

function renderSignInForm(error, retry) {
  const input = createElement("input", {
    type: "password",
    "aria-label": "Review token",
    placeholder: "Review token",
    required: true,
    autocomplete: "current-password",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    sessionStorage.setItem(TOKEN_KEY, input.value.trim());
    retry();
  };
  return [
    renderEmptyState(
      "Listening needs the review token",
      "Stored clips are recordings, so they have a token of their own.",
    ),
    createElement(
      "form",
      { class: "sign-in", onsubmit },
      input,
      createElement("button", { class: "primary" }, "Sign in"),
      createElement("p", { class: "failure" }, sessionStorage.getItem(TOKEN_KEY) && error.message),
    ),
  ];
}

// Returns null for a clip without labels.
export const getPresentTags = ({ labels }) => labels && Object.keys(labels).filter((tag) => labels[tag]);

export const formatTags = (tags) => tags.map(format.formatTagName).join(", ") || "No tags";

export const formatClipTime = (time, timezone) =>
  format.createDateFormatter(timezone, format.DAY_OPTIONS, format.TIME_OPTIONS).format(time);
