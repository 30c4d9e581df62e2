// Every page works without this script. With it a form also keeps its files, and survives a failed connection.
"use strict";

const one = (selector) => document.querySelector(selector);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const on = (type, selector, handle) =>
  addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handle(element, event);
  });

// Progress

let ticker;

function showProgress(label) {
  const began = Date.now();
  const [words, clock] = one("#progress").querySelectorAll("span");
  clearInterval(ticker);
  ticker = setInterval(() => {
    one("#progress").classList.add("shown");
    if (words.textContent !== label) words.textContent = label;
    clock.textContent = `${Math.round((Date.now() - began) / 1000)} s`;
  }, 400);
}

function hideProgress() {
  clearInterval(ticker);
  one("#progress").classList.remove("shown");
}

on("submit", "form", (form) => showProgress(form.dataset.progress ?? "Working"));
on("click", "a[href]", (link, event) => {
  const staysHere = link.hash || link.target || link.download || link.pathname.includes("/download/");
  if (!(staysHere || event.ctrlKey || event.metaKey || event.shiftKey)) showProgress("Reading the records");
});

// A form is sent in the background and stays as it is, so it keeps its files, and Back restores it.
// Only the outcome or the error is taken from the page that comes back.

on("submit", "form[data-draft]", async (form, event) => {
  event.preventDefault();
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  const reply = await fetch(form.action, { method: "POST", body: new FormData(form) }).catch(() => null);
  const page = new DOMParser().parseFromString((await reply?.text().catch(() => "")) ?? "", "text/html");
  const news = page.querySelector("#outcome, #error") ?? failure(reply);
  const field = form.elements[page.querySelector("[aria-invalid]")?.name];
  for (const stale of document.querySelectorAll("#error, #outcome")) stale.remove();
  one("[aria-invalid]")?.removeAttribute("aria-invalid");
  if (field) {
    field.ariaInvalid = "true";
    field.closest(".field").append(news);
    unfold(field);
  } else if (news.id === "error") form.prepend(news);
  else one("h1").after(news);
  form.ariaBusy = null;
  hideProgress();
  news.tabIndex = -1;
  (field ?? news).focus();
});

function failure(reply) {
  let cause = "The connection failed, or a file has changed since it was chosen.";
  if (reply) cause = reply.status === 413 ? "That is too much at once." : `No answer came (error ${reply.status}).`;
  return make("p", { id: "error", className: "alert", role: "alert", textContent: `${cause} Your entries are kept.` });
}

const unfold = (field) => field.closest("details")?.setAttribute("open", "");

// Files add up, whether they are chosen or dropped anywhere on the page.

function setFiles(input, files) {
  const transfer = new DataTransfer();
  const distinct = new Map(files.map((file) => [`${file.name} ${file.size} ${file.lastModified}`, file]));
  input.chosen = [...distinct.values()];
  input.chosen.forEach((file) => transfer.items.add(file));
  input.files = transfer.files;
  const items = input.chosen.map((file) => {
    const remove = make("button", { type: "button", textContent: "Remove", ariaLabel: `Remove ${file.name}` });
    remove.onclick = () => {
      setFiles(input, input.chosen.filter((other) => other !== file));
      input.focus();
    };
    const item = make("li", { textContent: `${file.name} ` });
    item.append(remove);
    return item;
  });
  input.parentNode.querySelector(".chosen").replaceChildren(...items);
}

const addFiles = (input, files) => setFiles(input, [...(input.multiple ? (input.chosen ?? []) : []), ...files]);
const dropsFiles = (event) => one("#files") && event.dataTransfer.types.includes("Files") && event.target.type !== "file";

on("change", "input[type=file]", (input) => addFiles(input, input.files));
addEventListener("dragover", (event) => dropsFiles(event) && event.preventDefault());
addEventListener("drop", (event) => {
  if (!dropsFiles(event)) return;
  event.preventDefault();
  addFiles(one("#files"), event.dataTransfer.files);
  one("#files").focus();
});

// Lists and bold type are part of the marked text, and only the clipboard's HTML still has them.

let pasted = "";

on("paste", "#text", (text, event) => {
  const replacesAll = text.selectionEnd - text.selectionStart === text.value.length;
  pasted = replacesAll ? event.clipboardData.getData("text/html") : "";
});
on("input", "#text", (text) => {
  const html = text.form.elements.html;
  html.value = pasted.length <= html.dataset.longest ? pasted : "";
  one("#kept").textContent = html.value ? "Its formatting was kept, which helps." : "";
  pasted = "";
});

// A calendar fills the text field beside it, which also takes words such as "yesterday".

on("click", ".calendar input", (calendar) => calendar.showPicker());
on("change", ".calendar input", (calendar) => (one(`#${calendar.dataset.for}`).value = calendar.value));

for (const calendar of document.querySelectorAll(".calendar")) calendar.hidden = false;

// After Back

addEventListener("pageshow", () => {
  hideProgress();
  one("form.filters")?.reset(); // the boxes must match the rows
  setTimeout(() => {
    for (const field of one("form[data-draft]")?.elements ?? []) {
      if (field.value) unfold(field);
      if (field.files?.length) addFiles(field, field.files);
    }
  });
});
addEventListener("pagehide", () => one("#outcome")?.remove()); // it must not outlast a sign-out
