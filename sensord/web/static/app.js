// Hash router. A page removes its timers and listeners when its AbortSignal aborts.

import { renderEmptyState, setChildren } from "./dom.js";
import { showStatus } from "./status.js";
import { getPath, getViewState } from "./view-state.js";

// The first page loads alone, and the others after a delay, so that they also open during an outage.
const PAGE_LOADERS = {
  "/": async () => (await import("./overview.js")).renderOverviewPage,
  "/sensor": async () => (await import("./sensor.js")).renderSensorPage,
  "/compare": async () => (await import("./compare.js")).renderComparePage,
  "/review": async () => (await import("./review.js")).renderReviewPage,
};
const PREFETCH_DELAY_MS = 3000;

let [pageController, currentPageKey] = [null, null];

async function renderRoute() {
  const [path, state, main] = [getPath(), getViewState(), document.querySelector("main")];
  // The Review page restarts on every navigation. The others follow the view state while they run.
  const pageKey = path === "/sensor" ? `${path} ${state.get("id")}` : path;
  if (pageKey === currentPageKey && path !== "/review") return;
  pageController?.abort();
  [pageController, currentPageKey] = [new AbortController(), pageKey];
  const { signal } = pageController;
  const links = [...document.querySelectorAll("nav a")];
  const currentLink = links.find((link) => link.hash === `#${path}`) ?? links[0];
  for (const link of links) link.ariaCurrent = link === currentLink ? "page" : null;
  showStatus(null);
  main.replaceChildren();
  scrollTo(0, 0);
  const loadPage = PAGE_LOADERS[Object.hasOwn(PAGE_LOADERS, path) ? path : "/"];
  const renderPage = await loadPage().catch((error) => {
    return () => setChildren(main, renderEmptyState("Could not load this page", `Reload to retry. ${error}`));
  });
  if (!signal.aborted) renderPage(main, signal, state);
}

addEventListener("hashchange", renderRoute);
renderRoute().then(() =>
  setTimeout(() => Promise.allSettled(Object.values(PAGE_LOADERS).map((load) => load())), PREFETCH_DELAY_MS),
);
