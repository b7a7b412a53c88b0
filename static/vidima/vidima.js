// Enhancements for all pages. Every page also works without JavaScript.
"use strict";

// Times: the server writes UTC, and the reader sees their own zone.
const inFull = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const withZone = new Intl.DateTimeFormat(undefined, { dateStyle: "full", timeStyle: "long" });
const relative = new Intl.RelativeTimeFormat("en", { style: "short" });
const UNITS = [["day", 86400], ["hour", 3600], ["minute", 60]];
const amount = (count, unit) => count.toLocaleString("en", { style: "unit", unit });

function fromNow(moment) {
  const seconds = (moment - Date.now()) / 1000;
  const [unit, size] = UNITS.find(([, size]) => Math.abs(seconds) >= size) ?? [];
  return { seconds, unit, count: Math.trunc(seconds / size) };
}

// In two units, since "in 1 day" would hide up to 23 more hours.
function timeLeft(seconds) {
  const largest = UNITS.findIndex(([, size]) => seconds >= size);
  const parts = UNITS.map(([unit, size], index) => [Math.floor((seconds % (UNITS[index - 1]?.[1] ?? Infinity)) / size), unit]);
  return parts.slice(largest, largest + 2).filter(([count]) => count).map(([count, unit]) => amount(count, unit)).join(" ");
}

function ago(moment) {
  const { seconds, unit, count } = fromNow(moment);
  if (seconds >= 60) return `in ${timeLeft(seconds)}`;
  if (unit) return relative.format(count, unit);
  return seconds > 10 ? "within a minute" : "just now";
}

function age(moment) {
  const { unit, count } = fromNow(moment);
  return unit ? amount(Math.abs(count), unit) : "<1 min";
}

const timeStyles = { local: inFull.format, ago, age, for: (moment) => `for ${age(moment)}` };

function showTimes() {
  for (const time of document.querySelectorAll("time[data-style]")) {
    const moment = new Date(time.dateTime);
    const text = timeStyles[time.dataset.style](moment);
    if (time.textContent !== text) time.textContent = text;
    time.title = withZone.format(moment);
  }
}

// A part marked data-live polls. It pauses in a hidden tab, and while a refresh would disturb the user.
let pressing = false;
let lastAnswer = null;
let unfolded = [];
addEventListener("pointerdown", () => (pressing = true));
for (const name of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(name, () => (pressing = false));

const isLive = (event) => event.detail.requestConfig.elt.matches("[data-live]");
const isSelectedIn = (part) => !getSelection().isCollapsed && part.contains(getSelection().anchorNode);

// A part marked data-stream shows text as a model writes it. A hidden tab gives up its connection, since a browser
// has only a few for each site.
let source = null;

function followText() {
  source?.close();
  const part = document.querySelector("[data-stream]");
  if (!part || document.hidden) return;
  source = new EventSource(`${part.dataset.stream}?after=${part.dataset.after}`);
  const show = ({ type, data, lastEventId }) => {
    const { call, html } = JSON.parse(data); // the server has escaped it
    const reply = part.querySelector(`[data-call="${call}"] > bdi`);
    if (type === "reset") reply?.replaceChildren();
    else reply?.insertAdjacentHTML("beforeend", html);
    part.dataset.after = lastEventId;
  };
  for (const type of ["text", "reset"]) source.addEventListener(type, show);
}
document.addEventListener("visibilitychange", followText);

document.addEventListener("htmx:beforeRequest", (event) => {
  if (isLive(event) && document.hidden) event.preventDefault();
});

document.addEventListener("htmx:beforeSwap", (event) => {
  const { xhr, target } = event.detail;
  if ([409, 422].includes(xhr.status)) {
    // A refusal comes with the part that explains it.
    Object.assign(event.detail, { shouldSwap: true, isError: false });
  } else if ([403, 404].includes(xhr.status)) {
    location.reload(); // the whole page says what has changed
  } else if (isLive(event) && xhr.status === 200) {
    if (xhr.response === lastAnswer || pressing || isSelectedIn(target)) event.detail.shouldSwap = false;
    else lastAnswer = xhr.response;
  }
  unfolded = [...target.querySelectorAll("details[id][open]")].map((details) => details.id);
});

document.addEventListener("htmx:afterSwap", () => {
  for (const id of unfolded) document.getElementById(id)?.setAttribute("open", "");
  showTimes();
  followText();
});

document.addEventListener("htmx:afterRequest", ({ detail: { xhr, requestConfig } }) => {
  const isDiskFull = xhr.status === 507;
  document.getElementById("offline").hidden = isDiskFull || (xhr.status > 0 && xhr.status < 500);
  // A live refresh only reads, so it succeeds on a full disk, and must not hide the notice.
  if (isDiskFull || requestConfig.verb !== "get") document.getElementById("disk-full").hidden = !isDiskFull;
});

// A button sends its form once, however it is pressed. The server also answers a repeat without acting again.
const HELD_MS = 5000; // after a download, or a load that was stopped, the page is still here
const sentAt = new WeakMap();
const posts = (form) => form?.getAttribute("method") === "post";
const hold = ({ submitter, target }) => sentAt.set(submitter ?? target, performance.now());

function ignore(event) {
  event.preventDefault();
  event.stopImmediatePropagation();
}

// The second click of a double click may land on a button that has taken the first one's place.
addEventListener("click", (event) => {
  const button = event.target.closest("button");
  if (event.detail > 1 && button?.type === "submit" && !button.formNoValidate && posts(button.form)) ignore(event);
}, true);
addEventListener("submit", (event) => {
  if (performance.now() - sentAt.get(event.submitter ?? event.target) < HELD_MS) ignore(event);
}, true);
addEventListener("submit", (event) => posts(event.target) && !event.defaultPrevented && hold(event));
document.addEventListener("htmx:beforeOnLoad", ({ detail: { xhr, requestConfig } }) => {
  if (xhr.getResponseHeader("HX-Redirect") && requestConfig.triggeringEvent?.type === "submit") hold(requestConfig.triggeringEvent);
});

// A filter applies as soon as it is chosen.
document.addEventListener("change", ({ target }) => {
  if (target.matches(".filters select")) target.form.requestSubmit();
});

// Back may bring a page out of the browser's memory, with a form that has since been answered.
addEventListener("pageshow", (event) => event.persisted && location.reload());

showTimes();
followText();
setInterval(showTimes, 30_000);
