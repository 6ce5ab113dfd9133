// The view state is the query of the URL's fragment, so that a link, a reload and Back all restore it.

const CHANGE_EVENT = "viewstatechange";

export const getPath = () => location.hash.slice(1).split("?")[0] || "/";

export const getViewState = () => new URLSearchParams(location.hash.split("?").slice(1).join("?"));

// In `changes`, null or "" removes a parameter, and an array repeats it.
export function buildUrl(path, changes, state = new URLSearchParams()) {
  for (const [name, values] of Object.entries(changes)) {
    state.delete(name);
    for (const value of [values].flat()) if (value != null && value !== "") state.append(name, value);
  }
  return state.size ? `#${path}?${state}` : `#${path}`;
}

// Returns the URL of the current view with `changes` applied.
export const getViewUrl = (changes) => buildUrl(getPath(), changes, getViewState());

// Use `replace` for continuous changes, such as typing or panning, which must not flood the history.
export function setViewState(changes, { replace = false } = {}) {
  const url = getViewUrl(changes);
  if (url === location.hash) return;
  history[replace ? "replaceState" : "pushState"](null, "", url);
  dispatchEvent(new Event(CHANGE_EVENT));
}

export function onViewStateChange(signal, callback) {
  for (const type of ["hashchange", CHANGE_EVENT]) addEventListener(type, callback, { signal });
}

// Returns the parameter if it is a key of `options`, or else `defaultKey`.
export const getChoice = (state, name, options, defaultKey) =>
  Object.hasOwn(options, state.get(name)) ? state.get(name) : defaultKey;

// Returns the parameter if it is a non-negative integer below `limit`, or else null.
export const getInteger = (state, name, limit) =>
  /^\d+$/.test(state.get(name)) && Number(state.get(name)) < limit ? Number(state.get(name)) : null;
