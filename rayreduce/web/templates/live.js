// Keeps a page up to date by fetching it again, for as long as its <main> has data-live.
// Whenever it is not up to date, it says so.

const PAUSE_MS = 1000;
const LONGEST_PAUSE_MS = 3000;
const OLD_MS = 5000;
const GIVE_UP_MS = 60000; // on one answer, since a connection can die without a word

let shownAt = Date.now();
let reason = ""; // why the latest try left the page as it was

async function refresh() {
  const began = Date.now();
  if (!document.hidden) {
    reason = await update();
    if (!reason) shownAt = Date.now();
    sayIfStale();
  }
  // A page that is slow to make is asked for less often.
  schedule(Math.min(Math.max(PAUSE_MS, 5 * (Date.now() - began)), LONGEST_PAUSE_MS));
}

// Returns the reason if it could not.
async function update() {
  let response, page;
  try {
    response = await fetch(location.href, { signal: AbortSignal.timeout(GIVE_UP_MS) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return "The server does not answer.";
  }
  const problem = page.getElementById("problem");
  const isShowingOne = problem && document.getElementById("problem");
  if (!page.querySelector("main") || !(response.ok || isShowingOne)) {
    return problem?.textContent ?? `The server answers with status ${response.status}.`;
  }
  return show(page) ? "" : "It is paused while text is selected.";
}

function sayIfStale() {
  const notice = document.getElementById("stale");
  const why = reason || (Date.now() - shownAt > OLD_MS && "The server is slow to answer.");
  notice.hidden = !(why && isLive());
  const time = new Date(shownAt).toLocaleTimeString();
  const text = notice.hidden ? "" : `This page is out of date: it is from ${time}. ${why}`;
  if (notice.textContent !== text) notice.textContent = text;
}

// Replaces only the sections that differ, and keeps what the reader has opened, ticked or
// scrolled. It changes nothing, and returns false, if that would undo a selection.
function show(page) {
  const [main, fresh] = [document, page].map((each) => each.querySelector("main"));
  for (const details of main.querySelectorAll("details[id]")) {
    page.getElementById(details.id)?.toggleAttribute("open", details.open);
  }
  const [before, after] = [[...main.children], [...fresh.children]];
  const outdated = before.filter((section, index) => !section.isEqualNode(after[index] ?? null));
  if (outdated.some(hasSelection)) return false;
  const ticked = [...main.querySelectorAll("input:checked")].map((box) => box.id);
  const focused = document.activeElement?.id;
  const scrolls = [...main.querySelectorAll(".scroll[id], pre[id]")].map((box) => [
    box.id,
    box.scrollLeft,
    box.scrollTop,
  ]);
  after.forEach((section, index) => {
    if (!before[index]) main.append(section);
    else if (outdated.includes(before[index])) before[index].replaceWith(section);
  });
  before.slice(after.length).forEach((section) => section.remove());
  for (const [id, left, top] of scrolls) document.getElementById(id)?.scrollTo(left, top);
  for (const box of main.querySelectorAll("[type=checkbox]")) box.checked = ticked.includes(box.id);
  if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
  main.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
  document.title = page.title;
  return true;
}

function hasSelection(section) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(section);
}

function isLive() {
  return document.querySelector("main[data-live]") !== null;
}

function schedule(milliseconds) {
  if (isLive()) setTimeout(refresh, milliseconds);
}

document.addEventListener("submit", (event) => {
  const { confirm: question, busy } = event.target.dataset;
  if (question && !confirm(question)) event.preventDefault();
  else if (busy) event.target.querySelector("button").textContent = busy;
});

schedule(PAUSE_MS);
setInterval(sayIfStale, PAUSE_MS / 2);
