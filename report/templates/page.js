// Wires the page together. `?sae=1` shows another dictionary, and `#concept-12` opens a concept.

const other = document.querySelectorAll("template.view")[
  new URLSearchParams(location.search).get("sae") - 1
];
if (other) document.getElementById("view").replaceChildren(other.content);
document.getElementById("dictionary")?.addEventListener("change", ({ target }) => {
  location.search = `sae=${target.selectedIndex}`;
});

const catalogue = await Catalogue.open(JSON.parse(document.getElementById("data").textContent));
const table = new ConceptTable(catalogue);
const dialog = document.getElementById("concept");

function openConcept(concept, place) {
  history.replaceState(null, "", `#concept-${concept}`);
  return showConcept(catalogue, concept, place);
}

function openLinkedConcept() {
  const concept = Number(location.hash.match(/^#concept-(\d+)$/)?.[1]);
  if (concept < catalogue.width) showConcept(catalogue, concept, table.place);
}

/** Shows a set wherever there is one to choose, and keeps the clicked tab where it was. */
function chooseSet(tab) {
  const [{ set }, top] = [tab.dataset, tab.getBoundingClientRect().top];
  for (const block of document.querySelectorAll(`.per-set:has([data-of="${set}"])`)) {
    for (const each of block.querySelectorAll("[data-of]")) each.hidden = each.dataset.of !== set;
    for (const each of block.querySelectorAll(".tabs button")) {
      each.ariaPressed = each.dataset.set === set;
    }
  }
  scrollBy(0, tab.getBoundingClientRect().top - top);
  table.filter({ set });
}

document.addEventListener("click", ({ target }) => {
  if (target === dialog) return dialog.close();
  const clicked = target.closest("[data-concept], [data-family], [data-set]");
  if (!clicked) return;
  const { concept, ...filters } = clicked.dataset;
  if (concept) return openConcept(Number(concept), Number(filters.set ?? table.place));
  if (clicked.matches(".tabs button")) return chooseSet(clicked);
  dialog.close();
  table.filter(filters, true);
  document.getElementById("concepts").scrollIntoView();
});
dialog.addEventListener("close", () => history.replaceState(null, "", location.href.split("#")[0]));
addEventListener("hashchange", openLinkedConcept);

openLinkedConcept();
await table.start();
watchFigures(catalogue, openConcept);
document.body.classList.add("ready");
