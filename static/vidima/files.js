// Files that are too large are refused when they are chosen, before any byte is sent.
document.addEventListener("change", ({ target }) => {
  if (!target.matches("input[data-max-bytes]")) return;
  const inputs = [...target.form.querySelectorAll("input[data-max-bytes]")];
  const total = inputs.flatMap((input) => [...input.files]).reduce((sum, file) => sum + file.size, 0);
  for (const input of inputs) input.setCustomValidity("");
  if (total <= target.dataset.maxBytes) return;
  target.setCustomValidity(`The files of one form can have at most ${target.dataset.maxSize} together.`);
  target.reportValidity();
});
