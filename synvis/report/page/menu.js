// The menu of sections in the header. On a narrow screen it is collapsed behind a button that names the current section.

const setMenuExpanded = (isExpanded) => { document.getElementById("menu-button").ariaExpanded = isExpanded; };

function appendMenuEntry(id, title) {
  const navigate = () => { setMenuExpanded(false); urlState.updateParams({ at: id }); };
  document.querySelector("header nav").append(createAnchor({ at: id }, navigate, {}, title));
}

// Returns the target of the last navigation until the user scrolls; then the section at the top of the viewport.
function findCurrentSection() {
  const sections = [...document.querySelectorAll("main > section")], top = document.querySelector("header").offsetHeight + innerHeight / 5;
  return findSection(scrollTarget?.id) ?? sections.find((section) => section.getBoundingClientRect().bottom > top) ?? sections.at(-1);
}

function markCurrentSection() {
  const id = findCurrentSection()?.id, button = document.getElementById("menu-button");
  for (const link of document.querySelectorAll("header nav a")) {
    link.ariaCurrent = link.hash === `#at=${id}` ? "location" : null;
    if (link.ariaCurrent && button.textContent !== link.textContent) button.textContent = link.textContent;
  }
}

function enableMenu() {
  const header = document.querySelector("header"), button = document.getElementById("menu-button");
  button.onclick = () => setMenuExpanded(button.ariaExpanded !== "true");
  header.onkeydown = (event) => {
    if (event.key !== "Escape" || button.ariaExpanded !== "true") return;
    setMenuExpanded(false);
    button.focus();
  };
  for (const type of ["pointerdown", "focusin"]) addEventListener(type, ({ target }) => target.closest("#menu-button, header nav") || setMenuExpanded(false));
  addEventListener("scroll", markCurrentSection);
  // The menu wraps, so the header's height depends on the sections and on the viewport's width.
  new ResizeObserver(() => {
    document.documentElement.style.setProperty("--header-height", `${header.offsetHeight}px`);
    alignScrollTarget();
  }).observe(header);
}
