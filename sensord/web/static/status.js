// The connection indicator and the outage banner.

import { updateChildren } from "./dom.js";

let lastSuccessTime;

// Whether the daemon or Redis is unavailable, as opposed to a request being invalid.
export const isOutageError = (error) => Boolean(error) && !(error.status < 500);

const endSentence = (text) => text.replace(/^./, (letter) => letter.toUpperCase()).replace(/\.?$/, ".");

// `daemonStatus` is the /status response, or null on a page that does not poll.
export function showStatus(daemonStatus, requestError) {
  let [indicator, message] = [daemonStatus && "Live", null];
  if (requestError) {
    const age = lastSuccessTime ? ` Last updated at ${lastSuccessTime.toLocaleTimeString("en-GB")}.` : "";
    [indicator, message] = ["Disconnected", `${endSentence(requestError.message)}${age} Retrying.`];
  } else if (daemonStatus?.errors.length) {
    indicator = "Not receiving";
    message = `New data is delayed or missing. ${daemonStatus.errors.map(endSentence).join(" ")}`;
  }
  const warning = daemonStatus?.warnings.map(endSentence).join(" ");
  if (!requestError) lastSuccessTime = daemonStatus && new Date();
  const [indicatorElement, banner] = ["connection", "connection-error"].map((id) =>
    document.getElementById(id),
  );
  updateChildren(indicatorElement, indicator);
  updateChildren(banner, message ?? warning);
  banner.hidden = !message && !warning;
  banner.classList.toggle("warning", !message);
  indicatorElement.classList.toggle("failed", Boolean(message));
  document.body.classList.toggle("disconnected", Boolean(requestError));
}
