// Review shortcuts. A key clicks the element that names it in data-key. An answer takes two steps: a letter
// chooses it and moves to the comment, where stray typing is harmless, and Ctrl+Enter sends it.
"use strict";
{
  const OFF = "vidima:keys-off";
  const find = (selector) => document.querySelector(selector);
  const isTyping = (target) => target.matches("textarea, select, input:not([type=checkbox], [type=radio])");

  function mark(button) {
    find(".chosen")?.classList.remove("chosen");
    button?.classList.add("chosen");
    find("#chosen")?.replaceChildren(button ? `Ctrl+Enter: ${button.querySelector("span").textContent}` : "");
  }

  function choose(button) {
    mark(button);
    find("#comment").focus();
    find("#chosen").scrollIntoView({ block: "nearest" });
  }

  // Ctrl+Enter sends the answer that has the focus. From a field, it sends the answer chosen for that
  // field's form, or saves the edit. On any other button or link, such as Cancel or Skip, it sends nothing.
  function meant(focused) {
    if (focused.matches("[data-choose], [data-send]")) return focused;
    if (focused.matches("textarea, select, input")) return focused.form?.querySelector(".chosen, [data-send]");
    return focused === document.body ? find(".chosen, [data-send]") : null;
  }

  function send(focused) {
    const button = meant(focused);
    if (!button) return find("#chosen")?.replaceChildren("Choose an answer first: Esc, then a, c or r");
    button.focus(); // htmx sends the value of the button that has the focus
    button.click();
  }

  function step(by) {
    const rows = [...document.querySelectorAll("[data-row]")];
    rows[Math.max(rows.indexOf(document.activeElement) + by, 0)]?.focus();
  }

  function press(key) {
    const answer = find(`[data-choose="${CSS.escape(key)}"]`);
    const control = find(`[data-key="${CSS.escape(key)}"]:not([hidden] *)`);
    if (answer?.disabled) mark(null); // or the answer chosen before would be sent in its place
    else if (answer) choose(answer);
    else if (control?.matches("input")) control.select();
    else control?.click();
    return Boolean(answer ?? control);
  }

  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    const sheet = find(":popover-open");
    if (event.isComposing || (sheet && key !== "?")) return;
    if (key === "Enter" && (event.ctrlKey || event.metaKey) && find("#answer, [data-send]")) {
      event.preventDefault();
      if (!event.repeat) send(target);
    } else if (key === "Escape") {
      mark(null);
      if (isTyping(target)) target.blur();
    } else if (!(event.ctrlKey || event.metaKey || event.altKey || isTyping(target) || localStorage.getItem(OFF))) {
      if (key === "j" || key === "k") step(key === "j" ? 1 : -1);
      else if (!event.repeat && press(key)) event.preventDefault();
    }
  });

  // Going to another answer, or out of the form, takes the choice back. So does a press on another
  // answer, since Safari gives a button no focus.
  for (const name of ["focusin", "pointerdown"]) {
    document.addEventListener(name, ({ target }) => {
      const isElsewhere = name === "focusin" && !target.closest("#answer");
      if (find(".chosen") && (isElsewhere || target.closest("[data-choose]:not(.chosen)"))) mark(null);
    });
  }

  // The second half of a double click can land on the next request's button.
  document.addEventListener("click", (event) => event.detail > 1 && event.target.closest("[data-choose]") && event.preventDefault(), true);

  function showStanding() {
    if (find("[data-closed]")) {
      for (const part of document.querySelectorAll("[data-while-open], .subject [data-key=e]")) part.remove();
      for (const part of document.querySelectorAll("[data-once-closed]")) part.hidden = false;
      if (find("#comment")?.value === "") find("#answer").hidden = true;
    }
    // A refused answer stays chosen, so that Ctrl+Enter sends it again.
    const refused = find("[data-chosen]");
    if (refused) mark(refused.querySelector(`[value="${CSS.escape(refused.dataset.chosen)}"]:enabled`));
    refused?.removeAttribute("data-chosen");
  }
  document.addEventListener("htmx:afterSwap", showStanding);
  showStanding();

  // This stays until the next try, while the page's own notice goes with the next poll that succeeds.
  document.addEventListener("htmx:beforeRequest", ({ detail: { elt } }) => elt.id === "answer" && find("#unsent")?.setAttribute("hidden", ""));
  for (const name of ["htmx:sendError", "htmx:timeout", "htmx:responseError"]) {
    document.addEventListener(name, ({ target }) => target.id === "answer" && find("#unsent")?.removeAttribute("hidden"));
  }

  // The browser scrolls to a focused element only if it is outside the window, and the dock is inside it.
  document.addEventListener("focusin", ({ target }) => {
    if (!target.matches(".desk :focus-visible")) return;
    if (target.getBoundingClientRect().bottom > find("#decision").getBoundingClientRect().top) target.scrollIntoView();
  });

  const useKeys = find("#use-keys");
  function showKeys() {
    const off = document.documentElement.classList.toggle("keys-off", Boolean(localStorage.getItem(OFF)));
    if (useKeys) useKeys.checked = !off;
  }
  useKeys?.addEventListener("change", () => {
    localStorage.setItem(OFF, useKeys.checked ? "" : "yes");
    showKeys();
  });
  showKeys();
  find("[data-edit] :is([aria-invalid=true], textarea, select, input:not([type=hidden])):not([readonly])")?.focus();
}
