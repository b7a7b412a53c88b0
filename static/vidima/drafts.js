// What is typed into a form marked data-keep="KEY" survives a reload or a new sign-in, in this tab.
// A draft is content, so it is dropped once it is recorded, at sign-out, and when someone else signs in.
"use strict";
{
  const PREFIX = "vidima:draft:";
  const SENT_COOKIE = "vidima_sent"; // see drop_draft in workflow/web/http.py
  const { person, method } = document.getElementById("main").dataset;
  const own = `${PREFIX}${person}:`;
  const restored = new WeakSet();

  const isTick = (field) => field.matches("[type=checkbox], [type=radio]");
  const rowsOf = (form) => new FormData(form).getAll("_row");
  const fieldsOf = (form) =>
    [...form.elements].filter(
      (field) =>
        field.matches(":is(input, textarea, select)[name]") &&
        !field.matches("[type=hidden], [type=password], [type=file], [data-unkept], [readonly], :disabled"),
    );

  function valuesOf(field) {
    if (field.matches("select")) return [...field.selectedOptions].map((option) => option.value);
    return isTick(field) && !field.checked ? [] : [field.value];
  }

  function drop(isGone) {
    const keys = Object.keys(sessionStorage).filter((key) => key.startsWith(PREFIX) && isGone(key));
    for (const key of keys) sessionStorage.removeItem(key);
    return keys.length;
  }

  function save(form) {
    if (!form?.dataset.keep) return;
    const values = fieldsOf(form).map((field) => [field.name, valuesOf(field)]);
    sessionStorage.setItem(own + form.dataset.keep, JSON.stringify({ values, rows: rowsOf(form) }));
  }

  function fill(form, values) {
    const kept = new Map();
    for (const [name, each] of values) kept.set(name, [...(kept.get(name) ?? []), ...each]);
    return fieldsOf(form).filter((field) => {
      const [wanted, before] = [kept.get(field.name), JSON.stringify(valuesOf(field))];
      if (!wanted) return false;
      if (isTick(field)) field.checked = wanted.includes(field.value);
      else if (field.matches("select")) for (const option of field.options) option.selected = wanted.includes(option.value);
      else field.value = wanted[0];
      return JSON.stringify(valuesOf(field)) !== before;
    });
  }

  // The server draws the rows of a typed form. It answers a post with `_add` by drawing the form again, and saves nothing.
  function redraw(form, { values, rows }) {
    const posted = [...values, ["_row", rows], ["_add", ["-"]]];
    for (const field of [...fieldsOf(form), ...form.querySelectorAll("[name=_row]")]) field.disabled = true;
    for (const [name, each] of posted) {
      for (const value of each) form.append(Object.assign(document.createElement("input"), { type: "hidden", name, value }));
    }
    HTMLFormElement.prototype.submit.call(form); // a field may be named "submit"
  }

  function restore(form) {
    const draft = JSON.parse(sessionStorage.getItem(own + form.dataset.keep));
    restored.add(form);
    if (!draft) return;
    if (method === "GET" && String(draft.rows) !== String(rowsOf(form))) return redraw(form, draft);
    const changed = fill(form, draft.values);
    for (const field of changed) field.dispatchEvent(new Event("input", { bubbles: true }));
    save(form);
    if (changed.length) (form.querySelector(".card-body") ?? form).prepend(document.getElementById("restored").content.cloneNode(true));
  }

  function dropSent() {
    const sent = document.cookie.match(`(?:^|; )${SENT_COOKIE}=([^;]+)`)?.[1];
    if (sent && drop((key) => key.startsWith(own + decodeURIComponent(sent)))) document.cookie = `${SENT_COOKIE}=; max-age=0; path=/`;
    for (const { dataset } of document.querySelectorAll("[data-forget]")) drop((key) => key.startsWith(own + dataset.forget));
  }

  function refresh() {
    dropSent();
    for (const form of document.querySelectorAll("form[data-keep]")) if (!restored.has(form)) restore(form);
  }

  const tabs = new BroadcastChannel("vidima:signed-out");
  tabs.onmessage = () => drop(() => true);

  document.addEventListener("input", ({ target }) => save(target.form));
  document.addEventListener("submit", ({ target }) => {
    save(target);
    if (!target.matches("[data-sign-out]")) return;
    drop(() => true);
    tabs.postMessage(null);
  });
  document.addEventListener("click", ({ target }) => {
    const control = target.closest("[data-discard]");
    if (!control) return;
    sessionStorage.removeItem(own + control.closest("form").dataset.keep);
    if (control.matches("button")) location.replace(location.pathname + location.search);
  });
  document.addEventListener("htmx:afterSwap", refresh);

  drop((key) => !key.startsWith(own));
  addEventListener("DOMContentLoaded", refresh); // after the other scripts, which listen for what is filled in
}
