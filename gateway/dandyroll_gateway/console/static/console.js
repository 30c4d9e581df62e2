// Every page works without this. It adds progress, the clipboard's formatting, and dropping files anywhere.
"use strict";

const progress = document.getElementById("progress");
let ticker;

function showProgress(label) {
  const began = Date.now();
  clearInterval(ticker);
  ticker = setInterval(() => {
    const [words, clock] = progress.querySelectorAll("span");
    progress.classList.add("shown");
    if (words.textContent !== label) words.textContent = label;
    clock.textContent = `${Math.round((Date.now() - began) / 1000)} s`;
  }, 400);
}

addEventListener("pageshow", () => {
  clearInterval(ticker);
  progress.classList.remove("shown");
});
addEventListener("submit", (event) => showProgress(event.target.dataset.progress ?? "Working"));
addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  const staysHere = !link || link.hash || link.hasAttribute("download");
  if (!(staysHere || event.ctrlKey || event.metaKey || event.shiftKey)) showProgress("Reading the records");
});

const text = document.getElementById("text");
if (text) {
  // Lists and bold type are part of the marked text, and only the clipboard's HTML still has them.
  const html = text.form.elements.html;
  const kept = document.getElementById("kept");
  let pasted = "";
  text.addEventListener("paste", (event) => {
    const replacesAll = text.selectionEnd - text.selectionStart === text.value.length;
    pasted = replacesAll ? event.clipboardData.getData("text/html") : "";
  });
  text.addEventListener("input", () => {
    html.value = pasted.length <= html.dataset.longest ? pasted : "";
    kept.textContent = html.value ? "Its formatting was kept, which helps." : "";
    pasted = "";
  });
}

const files = document.querySelector("input[data-drop]");
if (files) {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files") && event.target.type !== "file";
  addEventListener("dragover", (event) => hasFiles(event) && event.preventDefault());
  addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    files.files = event.dataTransfer.files;
    files.focus();
  });
}
