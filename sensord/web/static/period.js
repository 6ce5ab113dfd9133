// The calendar period in the view state, and its picker.

import { createElement, renderButton, renderButtonGroup, renderControls } from "./dom.js";
import {
  DATE_OPTIONS,
  addDays,
  createDateFormatter,
  getHourStart,
  getLocalDate,
  getPeriodDates,
  isValidDate,
} from "./time.js";
import { getChoice, setViewState } from "./view-state.js";

// `step` is the chart's step in seconds.
const PERIODS = {
  day: { label: "Day", step: 3600, pollIntervalMs: 4000 },
  week: { label: "Week", step: 3600, pollIntervalMs: 4000 },
  month: { label: "Month", step: 14_400, pollIntervalMs: 12_000 },
  year: { label: "Year", step: 86_400, pollIntervalMs: 60_000 },
};
const MIN_DATE = "1971-01-01";
const MIN_TYPED_DATE = "2000-01-01";

// Returns the period that contains the `date` parameter, or `today` if there is none.
export function getPeriod(state, today) {
  const name = getChoice(state, "period", PERIODS, "week");
  const date = isValidDate(state.get("date")) && state.get("date") >= MIN_DATE ? state.get("date") : today;
  return { name, date, today, ...PERIODS[name], ...getPeriodDates(name, date) };
}

// Returns the view state of a period, which resets the opened hour and the lists' pages.
export const getPeriodState = (period, date) => ({
  period,
  date,
  hour: null,
  events_page: null,
  alerts_page: null,
  days_page: null,
});

// Returns the view state that opens the hour of `time`, within the period that contains it.
export const getHourState = (time, timeZone) => ({
  date: getLocalDate(time, timeZone),
  hour: getHourStart(time, timeZone),
  events_page: null,
});

export const formatPeriod = ({ first, last }) =>
  createDateFormatter("UTC", DATE_OPTIONS, first === last && { weekday: "short" }).formatRange(
    new Date(first),
    new Date(last),
  );

export function renderPeriodPicker({ name, date, today, first, last }) {
  const selectPeriod = (...period) => setViewState(getPeriodState(...period));
  return renderControls(
    createElement("input", {
      type: "date",
      "aria-label": "Date",
      value: date,
      min: MIN_TYPED_DATE,
      max: today,
      // A partly typed year, such as 0020, also fires `change`.
      onchange: ({ currentTarget: input }) =>
        input.value && input.validity.valid && selectPeriod(name, input.value),
    }),
    renderButtonGroup(
      renderButton("‹", () => selectPeriod(name, addDays(first, -1)), {
        label: `Previous ${name}`,
        isDisabled: first <= MIN_DATE,
      }),
      renderButton("›", () => selectPeriod(name, addDays(last, 1)), {
        label: `Next ${name}`,
        isDisabled: last >= today,
      }),
    ),
    renderButtonGroup(
      Object.entries(PERIODS).map(([period, { label }]) =>
        renderButton(label, () => selectPeriod(period, date), { isPressed: period === name }),
      ),
    ),
  );
}
