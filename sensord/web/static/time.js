// Time formatting and calendar arithmetic. A time is in Unix milliseconds, and a date is "YYYY-MM-DD".

export const [MINUTE_MS, HOUR_MS, DAY_MS] = [60_000, 3_600_000, 86_400_000];
export const TIME_OPTIONS = { hour: "2-digit", minute: "2-digit" };
export const SECOND_OPTIONS = { ...TIME_OPTIONS, second: "2-digit" };
export const DAY_OPTIONS = { weekday: "short", day: "numeric", month: "short" };
export const DATE_OPTIONS = { day: "numeric", month: "short", year: "numeric" };
const NUMERIC_OPTIONS = { year: "numeric", month: "numeric", day: "numeric", ...SECOND_OPTIONS };
const MAX_AGE_WITHOUT_YEAR_MS = 300 * DAY_MS;

const formatters = new Map();

// Formatters are cached, because constructing one is slow.
export function createDateFormatter(timeZone, ...options) {
  const merged = Object.assign({ timeZone }, ...options);
  const key = JSON.stringify(merged);
  if (!formatters.has(key)) formatters.set(key, new Intl.DateTimeFormat("en-GB", merged));
  return formatters.get(key);
}

// A day needs its year if it could be mistaken for a more recent one.
const getYearOptions = (time) => Date.now() - time > MAX_AGE_WITHOUT_YEAR_MS && { year: "numeric" };

export const formatTime = (time, timeZone, ...options) =>
  createDateFormatter(timeZone, ...options, options.includes(DAY_OPTIONS) && getYearOptions(time)).format(
    time,
  );

// Returns "Mon 4 Jan, 07:00 – 08:00", and repeats the date if the range ends on another day.
export function formatTimeRange(start, end, timeZone, timeOptions = TIME_OPTIONS) {
  const isSameDay = getLocalDate(start, timeZone) === getLocalDate(end, timeZone);
  const endText = formatTime(
    end,
    timeZone,
    !isSameDay && { ...DAY_OPTIONS, ...getYearOptions(start) },
    timeOptions,
  );
  return `${formatTime(start, timeZone, DAY_OPTIONS, timeOptions)} – ${endText}`;
}

export function getUtcOffsetMs(time, timeZone) {
  const parts = createDateFormatter(timeZone, NUMERIC_OPTIONS).formatToParts(time);
  const { year, month, day, hour, minute } = Object.fromEntries(
    parts.map(({ type, value }) => [type, value]),
  );
  return Date.UTC(year, month - 1, day, hour, minute) - Math.floor(time / MINUTE_MS) * MINUTE_MS;
}

export const isInBrowserZone = (time, timeZone) =>
  getUtcOffsetMs(time, timeZone) === -new Date(time).getTimezoneOffset() * MINUTE_MS;

const toDate = (utcTime) => new Date(utcTime).toISOString().slice(0, 10);

export const getLocalDate = (time, timeZone) => toDate(time + getUtcOffsetMs(time, timeZone));

// A local hour is not a UTC hour in zones such as India's and Nepal's.
export const getHourStart = (time, timeZone) => time - ((time + getUtcOffsetMs(time, timeZone)) % HOUR_MS);

export const addDays = (date, dayCount) => toDate(Date.parse(date) + dayCount * DAY_MS);

export const isValidDate = (text) =>
  /^(19[7-9]|[2-8]\d\d)\d-\d\d-\d\d$/.test(text) && Date.parse(text) >= 0 && addDays(text, 0) === text;

// Returns the first and last dates of the "day", "week", "month" or "year" of `date`. Weeks start on Monday.
export function getPeriodDates(period, date) {
  const [year, month] = date.split("-").map(Number);
  const monday = addDays(date, -((new Date(date).getUTCDay() + 6) % 7));
  const [first, last] = {
    day: [date, date],
    week: [monday, addDays(monday, 6)],
    month: [toDate(Date.UTC(year, month - 1)), toDate(Date.UTC(year, month, 0))],
    year: [`${year}-01-01`, `${year}-12-31`],
  }[period];
  return { first, last };
}

export function formatDuration(seconds) {
  if (seconds < 90) return `${Math.round(Math.max(seconds, 0))} s`;
  if (seconds < 5400) return `${Math.round(seconds / 60)} min`;
  const formatTenths = (value) => Number(value.toFixed(1));
  return seconds < 172_800 ? `${formatTenths(seconds / 3600)} h` : `${formatTenths(seconds / 86_400)} days`;
}

// Returns the two most significant units, such as "2.5 s", "5 min 20 s" or "3 h 15 min".
export function formatExactDuration(seconds) {
  if (seconds < 10) return `${Number(Math.max(seconds, 0).toFixed(1))} s`;
  const total = Math.round(seconds);
  const counts = { d: total / 86_400, h: (total / 3600) % 24, min: (total / 60) % 60, s: total % 60 };
  const parts = Object.entries(counts).map(([unit, count]) => count >= 1 && `${Math.floor(count)} ${unit}`);
  return parts.slice(parts.findIndex(Boolean)).slice(0, 2).filter(Boolean).join(" ");
}

export const formatAge = (time, now) => `${formatDuration((now - time) / 1000)} ago`;
