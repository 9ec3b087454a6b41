"use strict";
// Each source line has a number. `data-at` lists those that an element came from, the innermost first.
const byId = (id) => document.getElementById(id);
const numbersOf = (element) => element.dataset.at.split(" ");
const views = [...document.querySelectorAll(".view")];
const sourceLines = [...byId("source").querySelectorAll("[data-at]")];
const TOKENS = {
  python: new RegExp([
    /(?<comment>#.*)/, /(?<literal>"[^"]*"|'[^']*'|\b\d[\w.]*)/, /(?<name>@[\w.]+|\btl\.\w+)/,
    /(?<keyword>\b(?:def|for|in|if|elif|else|while|return|and|or|not|is|None|True|False)\b)/,
  ].map((part) => part.source).join("|"), "g"),
  ir: new RegExp([
    /(?<comment>\/\/.*|\/\*.*?\*\/)/, /(?<name>%[\w.#$\u0080-\uffff-]+|\bU?[RP](?:\d+|Z|T)\b)/,
    /(?<keyword>(?<=^\s*|^\s*%[^=]*= |^\s*@\S+\s+|\*\/\s+(?:@\S+ )?)[a-zA-Z][\w.:]*)/, /(?<literal>"[^"]*")/,
  ].map((part) => part.source).join("|"), "g"),
};
let current = null;
let selected = null;
let runs = [];
let run = -1;

// Colouring waits until a line is near the screen, since a listing can have thousands.
const painter = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting) continue;
    painter.unobserve(target);
    paint(target);
  }
});

function paint(line) {
  const text = line.textContent;
  const parts = [];
  let end = 0;
  for (const token of text.matchAll(TOKENS[line.parentElement.dataset.language])) {
    const span = document.createElement("span");
    span.className = Object.keys(token.groups).find((kind) => token.groups[kind]);
    span.textContent = token[0];
    parts.push(text.slice(end, token.index), span);
    end = token.index + token[0].length;
  }
  line.replaceChildren(...parts, text.slice(end));
}

function paintWhenSeen(pane) {
  if (!pane.dataset.isPainted) pane.querySelectorAll(".listing > div").forEach((line) => painter.observe(line));
  pane.dataset.isPainted = "yes";
}

function reveal(element, pane) {
  const [inner, outer] = [element, pane].map((each) => each.getBoundingClientRect());
  if (inner.top < outer.top || inner.bottom > outer.bottom) {
    pane.scrollTop += inner.top - outer.top - Math.max(Math.min(outer.height / 4, outer.height - inner.height), 0);
  }
}

function mark(callers = []) {
  for (const line of sourceLines) {
    line.classList.toggle("marked", line.dataset.at === selected);
    line.classList.toggle("caller", callers.includes(line.dataset.at));
  }
  const linked = [...current.querySelectorAll("[data-at]")];
  const marked = linked.filter((element) => element.classList.toggle("marked", numbersOf(element).includes(selected)));
  const isListing = current.querySelector(".listing") !== null;
  runs = marked.filter((element) => !isListing || !element.previousElementSibling?.classList.contains("marked"));
  run = -1;
  const count = `${marked.length} ${isListing ? "line" : "item"}${marked.length === 1 ? "" : "s"}`;
  byId("status").textContent = selected === null ? "Click a line" : count;
  byId("previous").disabled = byId("next").disabled = runs.length < 2;
}

function step(direction) {
  if (!runs.length) return;
  run = (Math.max(run, direction < 0 ? 0 : -1) + direction + runs.length) % runs.length;
  reveal(runs[run], current);
}

function showCounts() {
  const counts = new Map();
  for (const number of [...current.querySelectorAll(".listing > [data-at]")].flatMap(numbersOf)) {
    counts.set(number, (counts.get(number) ?? 0) + 1);
  }
  for (const line of sourceLines) line.dataset.count = counts.get(line.dataset.at) ?? "";
}

function showView() {
  current?.classList.remove("current");
  current = views.find((view) => `#${encodeURIComponent(view.dataset.view)}` === location.hash) ?? views[0];
  current.classList.add("current");
  const key = current.dataset.view;
  if ([...byId("passes").options].some((option) => option.value === key)) {
    byId("passes").value = key;
    byId("tile-tab").hash = encodeURIComponent(key);
  }
  for (const tab of document.querySelectorAll("nav a")) {
    tab.toggleAttribute("aria-current", tab.hash === `#${encodeURIComponent(key)}`);
  }
  paintWhenSeen(current);
  showCounts();
  mark();
  step(1);
}

function select(element) {
  const [number, ...callers] = numbersOf(element);
  const inSource = byId("source").contains(element);
  selected = inSource && number === selected ? null : number;
  mark(callers);
  if (inSource) step(1);
  else reveal(sourceLines[Number(number)], byId("source"));
}

document.addEventListener("click", ({ target }) => {
  const element = target.closest("[data-at]");
  if (element && getSelection().isCollapsed) select(element);
});
document.addEventListener("keydown", ({ key, target, ctrlKey, metaKey, altKey }) => {
  if (ctrlKey || metaKey || altKey || target === byId("passes")) return;
  if (key === "n" || key === "p") step(key === "n" ? 1 : -1);
  if (key === "Enter" && target.dataset.at) select(target);
});
byId("next").addEventListener("click", () => step(1));
byId("previous").addEventListener("click", () => step(-1));
byId("passes").addEventListener("change", ({ target }) => { location.hash = encodeURIComponent(target.value); });
addEventListener("hashchange", showView);
paintWhenSeen(byId("source"));
showView();
