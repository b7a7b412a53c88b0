// The table of a request that is decided item by item: its layout, its totals, and what Approve will do.
"use strict";
for (const box of document.querySelectorAll(".per-item")) {
  let width;
  const fit = () => {
    box.classList.remove("stacked");
    box.classList.toggle("stacked", box.scrollWidth > box.clientWidth + 1);
  };
  // In the next frame, since an observer must not resize what it observes.
  new ResizeObserver(() => width !== (width = box.clientWidth) && requestAnimationFrame(fit)).observe(box);
  document.fonts.ready.then(fit);
}

if (document.querySelector("[data-items]")) {
  const table = document.querySelector("[data-items]");
  const rows = [...table.querySelectorAll(":scope > table > tbody > tr")];
  const controlsIn = (part) => [...part.querySelectorAll("[name^=item]")];
  const isTicked = (control) => ["checkbox", "radio"].includes(control.type);
  const isRejected = (row) => row.querySelector("[name=reject]").checked;

  function isChanged(control) {
    if (control.options) return [...control.options].some((option) => option.selected !== option.defaultSelected);
    if (isTicked(control)) return control.checked !== control.defaultChecked;
    // A browser respells some values, such as a time with no seconds.
    return control.value !== Object.assign(control.cloneNode(), { value: control.defaultValue }).value;
  }

  // Sums are exact, so amounts are whole numbers of 10^-30 dollars.
  const PLACES = 30;
  function units(text) {
    const [, sign, whole, fraction = ""] = /^(-?)(\d*)(?:\.(\d{0,30}))?$/.exec(text) ?? [];
    return whole || fraction ? BigInt(sign + whole + fraction.padEnd(PLACES, "0")) : null;
  }

  function dollars(amount) {
    const digits = String(amount < 0n ? -amount : amount).padStart(PLACES + 1, "0");
    const fraction = digits.slice(-PLACES).replace(/0+$/, "").padEnd(2, "0");
    return `${amount < 0n ? "-" : ""}$${BigInt(digits.slice(0, -PLACES)).toLocaleString("en")}.${fraction}`;
  }

  function amountIn(cell) {
    const own = cell.querySelector(":scope > input, :scope > .field:only-of-type > input");
    const isEditedAsJson = controlsIn(cell.parentElement).some((each) => !each.name.includes(".") && isChanged(each));
    return own?.value ?? (isEditedAsJson || controlsIn(cell).some(isChanged) ? "" : cell.dataset.amount);
  }

  function showTotals(kept) {
    for (const total of table.querySelectorAll("[data-total]")) {
      const cells = kept.map((row) => row.cells[total.closest("td").cellIndex]);
      const amounts = cells.map((cell) => units(amountIn(cell)));
      total.textContent = amounts.includes(null) ? "unknown" : dollars(amounts.reduce((sum, each) => sum + each, 0n));
    }
    table.querySelector("[data-count]")?.replaceChildren(`${kept.length} of ${rows.length}`);
  }

  // Changes that lead to a new request approve nothing. They need no passkey, and whoever may not approve may send them.
  function showAnswer(kept, edited) {
    const button = document.querySelector("#answer [data-choose=a]");
    if (!button) return;
    const words = button.querySelector("span");
    button.first ??= { words: words.textContent, disabled: button.disabled };
    const rejected = rows.length - kept.length;
    const asksAgain = { rejection: rejected + edited, edit: edited }[table.dataset.asksAgain] > 0;
    const which = `${rejected ? ` ${kept.length} of ${rows.length}` : ""}${edited ? ` (${edited} edited)` : ""}`;
    words.textContent = asksAgain ? "Save changes" : button.first.words.replace("Approve", `Approve${which}`);
    button.value = asksAgain ? "edited" : "approved";
    button.disabled = button.first.disabled && !asksAgain;
  }

  function update() {
    for (const row of rows) {
      const isEdited = !isRejected(row) && controlsIn(row).some(isChanged);
      row.classList.toggle("edited", isEdited);
      for (const cell of row.cells) cell.classList.toggle("changed", controlsIn(cell).some(isChanged));
      // After a refusal without htmx, the controls start with what was posted, so those rows are posted again.
      for (const named of row.querySelectorAll("[name=edit]")) named.disabled = !(isEdited || "posted" in row.dataset);
    }
    const kept = rows.filter((row) => !isRejected(row));
    showTotals(kept);
    showAnswer(kept, table.querySelectorAll("tr.edited").length);
  }

  // Items that are not edited are left out, since the server limits the number of fields in a form.
  function trim(formData) {
    const named = new Set(formData.getAll("edit"));
    for (const name of new Set(formData.keys())) {
      if (/^item\d/.test(name) && !named.has(name.match(/\d+/)[0])) formData.delete(name);
    }
  }
  document.addEventListener("formdata", ({ target, formData }) => target.id === "answer" && trim(formData), true);
  document.addEventListener("htmx:configRequest", ({ detail }) => detail.elt.id === "answer" && trim(detail.formData));

  table.addEventListener("input", update);
  table.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && event.target.matches("input")) event.preventDefault(); // it would send the form
  });
  // Scrolling over a focused number would change it.
  table.addEventListener("wheel", ({ target }) => target.matches("[type=number]:focus") && target.blur(), { passive: true });
  document.addEventListener("htmx:afterSwap", ({ target }) => target.querySelector("#answer") && update(), true);
  update();
}
