// Keeps a page up to date by fetching it again, for as long as its <main> has data-live.

const PAUSE_MS = 1000;

async function refresh() {
  const began = performance.now();
  if (!document.hidden && getSelection().isCollapsed) {
    try {
      const response = await fetch(location.href);
      if (!response.ok) throw new Error(response.statusText);
      show(new DOMParser().parseFromString(await response.text(), "text/html"));
      document.body.classList.remove("offline");
    } catch {
      document.body.classList.add("offline");
    }
  }
  // A page that is slow to make is asked for less often.
  schedule(Math.max(PAUSE_MS, 5 * (performance.now() - began)));
}

// Replaces only the sections that differ, and keeps what the reader has opened or scrolled.
function show(page) {
  const [main, fresh] = [document, page].map((each) => each.querySelector("main"));
  for (const details of main.querySelectorAll("details[id]")) {
    page.getElementById(details.id)?.toggleAttribute("open", details.open);
  }
  const scrolls = [...main.querySelectorAll(".scroll[id], pre[id]")].map((box) => [
    box.id,
    box.scrollLeft,
    box.scrollTop,
  ]);
  const [before, after] = [[...main.children], [...fresh.children]];
  after.forEach((section, index) => {
    if (!before[index]) main.append(section);
    else if (!before[index].isEqualNode(section)) before[index].replaceWith(section);
  });
  before.slice(after.length).forEach((section) => section.remove());
  for (const [id, left, top] of scrolls) document.getElementById(id)?.scrollTo(left, top);
  main.toggleAttribute("data-live", fresh.hasAttribute("data-live"));
  document.title = page.title;
}

function schedule(milliseconds) {
  if (document.querySelector("main[data-live]")) setTimeout(refresh, milliseconds);
}

document.addEventListener("submit", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
});

schedule(PAUSE_MS);
