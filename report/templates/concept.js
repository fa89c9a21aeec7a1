// The view of one concept.

const NEIGHBOURS = 5;

const part = (title, reading, ...content) =>
  element("figure", {}, element("h3", {}, title), element("p.reading", {}, reading), ...content);

function plainTable(head, rows, words = 1) {
  const cell = (tag) => (content, i) => element(i < words ? `${tag}.words` : tag, {}, content);
  const table = element(
    "table.plain",
    {},
    element("thead", {}, element("tr", {}, head.map(cell("th")))),
    element("tbody", {}, rows.map((row) => element("tr", {}, row.map(cell("td"))))),
  );
  return element("div.scrolls", {}, table);
}

function coverage(catalogue, sets, concept) {
  const largest = Math.max(...sets.map(({ chi }) => chi[concept])) || 1;
  const scored = sets.some((set) => set.performance);
  const rows = sets.map((set) => {
    const at = (key) => set[key]?.[concept];
    const bar = element(`span.bar.${set.role}`, {}, element("i"));
    bar.firstChild.style.width = `${(100 * at("chi")) / largest}%`;
    const r = element(at("moved") ? "b" : "span", {}, signed(at("r")));
    return [
      [set.name, at("fades") ? fadeMark() : null],
      bar,
      significant(at("chi")),
      r,
      span(at("r_low"), at("r_high")),
      qValue(at("q")),
      count(at("firing")),
      ...(scored ? [significant(at("performance"))] : []),
    ];
  });
  const head = ["Set", "", "χ", "r", "95% interval", "q", "Documents"];
  if (scored) head.push("Performance");
  const reading = "A bold r has moved beyond noise. Documents are those in which it fires.";
  return part("In every set", reading, plainTable(head, rows, 2));
}

function namesOf(names) {
  if (!names) return null;
  const noted = (text, note) => [element("b", {}, text), element("small.note", {}, note)];
  const rows = names.map((row) => [
    noted(row.source, `${row.windows} windows`),
    noted(row.name ?? "No name", row.description ?? row.failure),
    row.score === null
      ? noted("–", (row.name && row.unscored) ?? "")
      : noted(row.score.toFixed(2), `on ${row.quiz_set}`),
  ]);
  const model = names.find((row) => row.labelled_by)?.labelled_by;
  const reading = model ? `Model-labelled, by ${model}. A score of 0.5 is chance.` : "";
  return part("Names", reading, plainTable(["From", "Name", "Score"], rows, 3));
}

/** r along each group of checkpoints, as Plotly's traces. */
function alongSteps({ series }, sets, concept) {
  return series.map(({ group, sets: places, x }) => {
    const [y, low, high] = ["r", "r_low", "r_high"].map((key) =>
      places.map((place) => sets[place][key][concept]),
    );
    return {
      name: element("span", {}, group).innerHTML, // Plotly reads HTML
      mode: "lines+markers",
      x,
      y,
      error_y: {
        array: y.map((r, i) => high[i] - r),
        arrayminus: y.map((r, i) => r - low[i]),
        width: 0,
      },
      hovertemplate: "%{y:+.2f}<extra></extra>",
    };
  });
}

function peakTokens(catalogue, sets, { shares }, concept) {
  const rows = sets.map((set, place) => {
    const share = (rank) => element("small", {}, ` ${shares[place][TOKENS * concept + rank]}%`);
    const tokens = catalogue.tokens(set, concept);
    return [set.name, chips(tokens.map((token, rank) => element("bdi", {}, token, share(rank))))];
  });
  const reading = "Where it is strongest in a document, and in what share of those it fires in.";
  return part("Peak tokens", reading, plainTable(["Set", "Tokens"], rows, 2));
}

function neighboursOf(catalogue, set, { neighbours, cosines }, concept) {
  const rows = [];
  for (let i = NEIGHBOURS * concept; i < NEIGHBOURS * (concept + 1) && neighbours[i] >= 0; i++) {
    rows.push([catalogue.button(set, neighbours[i]), (cosines[i] / 100).toFixed(2)]);
  }
  const family = catalogue.family[concept];
  const link = element("button.link", { dataset: { family } }, `family ${family}`);
  const table = plainTable(["Concept", "Cosine"], rows);
  table.querySelectorAll("td.words").forEach((cell) => cell.classList.add("concept-cell"));
  return part("Neighbours", ["The nearest decoder directions in ", link, "."], table);
}

function examplesOf(catalogue, examples, concept) {
  if (!examples) return null;
  if (!examples[concept]) {
    const command = element("code", {}, `chiscope show OUTPUT ${concept}`);
    const reading = ["The page quotes listed concepts only. For this one, run ", command, "."];
    return part("Strongest windows", reading);
  }
  const quote = ([peak, before, token, after]) =>
    element(
      "p.window",
      {},
      element("span.id", {}, significant(peak)),
      element("bdi", {}, before, element("mark", {}, token), after),
    );
  const bySet = examples[concept].flatMap((windows, place) =>
    windows.length ? [element("h4", {}, catalogue.sets[place].name), ...windows.map(quote)] : [],
  );
  return part("Strongest windows", "The peak is marked, and its activation is on the left.", bySet);
}

/** `place` is that of the set whose tokens name the neighbours. */
async function showConcept(catalogue, concept, place) {
  const details = await unpack(catalogue.details);
  const sets = await Promise.all([...catalogue.sets.keys()].map(catalogue.set));
  const [entry, match] = [details.library[concept], details.matches[concept]];
  const dialog = document.getElementById("concept");
  const traces = alongSteps(catalogue.steps, sets, concept);
  const chart = element("div.chart");
  const link = catalogue.neuronpedia && element(
    "a",
    { href: `${catalogue.neuronpedia}/${concept}`, target: "_blank", rel: "noreferrer" },
    "Neuronpedia ↗",
  );
  dialog.querySelectorAll(".js-plotly-plot").forEach((old) => window.Plotly.purge(old));
  dialog.replaceChildren(
    element(
      "div",
      {},
      element(
        "header",
        {},
        element("h2", { id: "concept-title" }, `Concept ${concept}`),
        link,
        element("button.close", { onclick: () => dialog.close(), ariaLabel: "Close" }, "×"),
      ),
      catalogue.given(concept),
      entry && element("p.reading", {}, entry[0], element("small.note", {}, entry[1].join(" › "))),
      coverage(catalogue, sets, concept),
      namesOf(details.names[concept]),
      match && part("Best match", match[1], element("bdi", {}, match[0])),
      traces.length > 0 && part("Along training", "r at each step, with its 95% interval.", chart),
      !entry && peakTokens(catalogue, sets, details, concept),
      examplesOf(catalogue, details.examples, concept),
      neighboursOf(catalogue, sets[place], details, concept),
    ),
  );
  document.getElementById("tip").hidden = true;
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
  if (traces.length) {
    const { title, log, colours } = catalogue.steps;
    await plot(chart, traces, {
      height: 240,
      colorway: colours,
      xaxis: { title: { text: title }, type: log ? "log" : "linear", tickformat: ",~g" },
      yaxis: { title: { text: "r" }, zeroline: true, rangemode: "tozero" },
    });
  }
}
