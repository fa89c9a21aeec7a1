// The atlas's page. `#concept-12` opens a concept.

const { library: concepts, examples } = await unpack(
  JSON.parse(document.getElementById("data").textContent),
);
const [dialog, tree, search] = ["concept", "tree", "search"].map((id) => document.getElementById(id));
const rows = [...examples.text.keys()];

const pill = (concept, note) =>
  element(
    "button.pill",
    { dataset: { concept }, title: concepts.description[concept] },
    element("bdi", {}, concepts.name[concept]),
    note && element("small", {}, note),
  );
const tagList = (tags) => element("span.tokens", {}, tags.map((tag) => element("bdi", {}, tag)));

/** Draws `size` items at a time, with a button for the next. */
function paged(selector, items, draw, size) {
  const list = element(selector);
  const next = element("button.link.next", { onclick: () => extend() }, "Show more");
  function extend() {
    list.append(...items.slice(list.children.length, list.children.length + size).map(draw));
    next.hidden = list.children.length === items.length;
  }
  extend();
  return element("div", {}, list, next);
}

const pills = (ids) => paged("div.pills", ids, (concept) => pill(concept), 200);

/** The classes at one depth among some concepts. Each is filled when it is first opened. */
function branches(ids, depth) {
  const classes = Map.groupBy(ids, (concept) => concepts.taxonomy[concept][depth]);
  const here = classes.get(undefined);
  classes.delete(undefined);
  const folded = [...classes.keys()].sort().map((title) => {
    const members = classes.get(title);
    const heading = element("summary", {}, title, element("small", {}, count(members.length)));
    const details = element("details", {}, heading);
    const fill = () => details.append(branches(members, depth + 1));
    details.addEventListener("toggle", fill, { once: true });
    return details;
  });
  return element("div", {}, here && pills(here), folded);
}

const searched = concepts.concept.map((c) =>
  [concepts.name[c], concepts.description[c], ...concepts.top_tags[c]].join(" ").toLowerCase(),
);

function showTree() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = concepts.concept.filter((c) => words.every((word) => searched[c].includes(word)));
  if (!found.length) tree.replaceChildren(element("p.empty", {}, "No concept matches."));
  else tree.replaceChildren(words.length ? pills(found) : branches(found, 0));
}

function chunk(row) {
  const listed = (items) => element("div.pills", {}, items.length ? items : "none");
  const [predicted, chances] = [examples.predicted?.[row], examples.probabilities?.[row]];
  const facts = {
    tags: tagList(examples.tags[row]),
    concepts: listed(examples.concepts[row].map((concept) => pill(concept))),
    annotator: predicted && listed(predicted.map((c, i) => pill(c, percent(chances[i])))),
    style: ["tone", "demographic", "alignment"].flatMap((h) => examples[h][row] ?? []).join(", "),
  };
  const terms = Object.entries(facts).flatMap(([name, value]) =>
    value ? [element("dt", {}, name), element("dd", {}, value)] : [],
  );
  const quote = element("blockquote", { dir: "auto" }, examples.text[row]);
  return element("div.chunk", {}, quote, element("dl", {}, terms));
}

function showConcept(concept) {
  const own = rows.filter((row) => examples.concepts[row].includes(concept));
  const close = element("button.close", { ariaLabel: "Close", onclick: () => dialog.close() }, "×");
  const uses = `Concept ${concept}. Its tags were given ${count(concepts.uses[concept])} times.`;
  const content = [
    element("header", {}, element("h2", { id: "concept-title" }, concepts.name[concept]), close),
    element("p", {}, concepts.description[concept]),
    element("p.reading", {}, concepts.taxonomy[concept].join(" › ")),
    element("p.reading", {}, uses),
    tagList(concepts.top_tags[concept]),
    paged("div", own, chunk, 5),
  ];
  dialog.replaceChildren(element("div", {}, content));
  history.replaceState(null, "", `#concept-${concept}`);
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

function showLinkedConcept() {
  const concept = Number(location.hash.match(/^#concept-(\d+)$/)?.[1]);
  if (concept < concepts.name.length) showConcept(concept);
}

const heldOut = rows.filter((row) => examples.held_out[row]);
const tabs = [...Map.groupBy(heldOut, (row) => examples.domain[row])].map(([name, own]) => {
  const tab = element("button", {}, name);
  tab.onclick = () => {
    for (const each of tabs) each.ariaPressed = each === tab;
    document.getElementById("chunks").replaceChildren(paged("div", own, chunk, 4));
  };
  return tab;
});
document.getElementById("domains").append(...tabs);
tabs[0]?.click();

document.addEventListener("click", ({ target }) => {
  const concept = target.closest("[data-concept]")?.dataset.concept;
  if (target === dialog) dialog.close();
  else if (concept) showConcept(Number(concept));
});
dialog.addEventListener("close", () => history.replaceState(null, "", "#"));
addEventListener("hashchange", showLinkedConcept);
search.addEventListener("input", showTree);

showTree();
showLinkedConcept();
watchFigures({ set: () => null, button: (_, concept) => pill(concept) }, showConcept);
document.body.classList.add("ready");
