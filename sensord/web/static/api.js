// HTTP API client.

const REQUEST_TIMEOUT_MS = 15_000;

// Omits null parameters. The URL is absolute because fetch rejects credentials in the document's URL.
export function getApiUrl(path, query = {}) {
  const parameters = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
  return `${location.origin}${location.pathname}api/v1/${path}?${parameters}`;
}

// Throws an Error with the server's message. Its `status` is the HTTP status, if there was a response.
export async function sendRequest(path, { query, signal, ...options } = {}) {
  const timeoutSignal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  let response;
  try {
    response = await fetch(getApiUrl(path, query), {
      ...options,
      signal: signal ? AbortSignal.any([signal, timeoutSignal]) : timeoutSignal,
    });
  } catch {
    throw new Error("The daemon is not responding.");
  }
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  const message =
    typeof detail === "string" ? detail : `The request failed with HTTP status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}
