// The table of all concepts. DataTables pages and sorts it, and asks here for the rows it shows.

const COLUMNS = [
  { title: "Concept", key: "id", className: "words concept-cell", orderSequence: ["asc", "desc"] },
  { title: "r", key: "r", format: signed },
  { title: "95% interval", key: "r_low" },
  { title: "q", key: "q", format: qValue, orderSequence: ["asc", "desc"] },
  { title: "χ", key: "chi", format: significant },
  { title: "χ reference", key: "chi_reference", format: significant },
  { title: "Documents", key: "firing", format: count },
  { title: "Class", key: "class" },
  { title: "Stays", key: "stays", format: percent },
  { title: "Rerun sd", key: "rerun_sd", format: known((value) => value.toFixed(2)) },
  { title: "Performance", key: "performance", format: significant },
];

class ConceptTable {
  constructor(catalogue) {
    this.catalogue = catalogue;
    this.root = document.getElementById("explorer");
    this.form = this.root.querySelector("form");
    this.fields = this.form.elements;
    const options = (pairs) => pairs.map(([value, text]) => element("option", { value }, text));
    const any = ["", "Any"];
    this.fields.set.append(...options(catalogue.sets.map(({ name }, place) => [place, name])));
    this.fields.set.value = catalogue.sets.findIndex(({ name }) => name === catalogue.first);
    this.fields.class.append(...options([any, ...catalogue.classes.entries()]));
    this.fields.list.append(
      ...options([any, ["moved", "All that moved"], ...catalogue.lists]),
    );
    this.form.addEventListener("submit", (event) => event.preventDefault());
    this.form.addEventListener("input", () => this.table?.draw());
  }

  async start() {
    const { jQuery } = await library("datatables");
    const drawn = new Promise((drawCallback) => {
      this.table = jQuery(this.root.querySelector("table")).DataTable({
        serverSide: true,
        ajax: (request, reply) => this.#page(request).then(reply),
        columns: COLUMNS.map(({ title, className, orderSequence = ["desc", "asc"] }, data) => (
          { title, className, orderSequence, data }
        )),
        order: [],
        orderMulti: false,
        autoWidth: false,
        pageLength: 15,
        layout: { topStart: null, topEnd: null, bottomEnd: { paging: { buttons: 5 } } },
        language: {
          info: "_START_ to _END_ of _TOTAL_ concepts",
          infoEmpty: "",
          infoFiltered: "",
          zeroRecords: "No concept matches.",
        },
        createdRow: (row, cells) => (row.dataset.concept = cells.concept),
        drawCallback,
      });
    });
    await drawn;
  }

  get place() {
    return Number(this.fields.set.value);
  }

  /** Sets some filters. With `only`, it clears the others, but for the set. */
  filter(values, only = false) {
    const cleared = only ? { search: "", class: "", list: "", family: "" } : {};
    for (const [name, value] of Object.entries({ ...cleared, ...values })) {
      this.fields[name].value = value;
    }
    if (only) this.table?.order([]);
    this.table?.draw();
  }

  #arrays = once(async (place) => {
    const set = await this.catalogue.set(place);
    const id = Int32Array.from({ length: this.catalogue.width }, (_, concept) => concept);
    return { ...set, id, chi_reference: set.reference.chi };
  });

  /** Concepts in an order, with the unknown last. Searching only filters it. */
  #sorted = once(async (request) => {
    const [place, key, direction] = request.split(" ");
    const arrays = await this.#arrays(Number(place));
    // The interval sorts by its cautious end.
    const by = arrays[key === "r_low" && direction === "asc" ? "r_high" : key] ?? arrays.chi;
    const sign = direction === "asc" ? 1 : -1;
    const isKnown = (concept) => !Number.isNaN(by[concept]);
    const order = arrays.id.filter(isKnown).sort((a, b) => sign * (by[a] - by[b]) || a - b);
    return [...order, ...arrays.id.filter((concept) => !isKnown(concept))];
  });

  #test(arrays) {
    const { search, family, list, class: own } = this.fields;
    const tests = [];
    const [wantedClass, wantedFamily] = [Number(own.value), Number(family.value)];
    if (own.value) tests.push((concept) => arrays.class?.[concept] === wantedClass);
    if (family.value) tests.push((concept) => this.catalogue.family[concept] === wantedFamily);
    if (list.value === "moved") {
      tests.push((concept) => arrays.moved?.[concept]);
    } else if (list.value) {
      const members = new Set(arrays.lists[list.value]);
      tests.push((concept) => members.has(concept));
    }
    tests.push(this.catalogue.matcher(arrays, search.value));
    return (concept) => tests.every((test) => test(concept));
  }

  async #page({ draw, start, length, order: [order] }) {
    const { place } = this;
    const arrays = await this.#arrays(place);
    // Until a heading is clicked, a list keeps its own order.
    const sorted =
      (!order && arrays.lists[this.fields.list.value]) ||
      (await this.#sorted(`${place} ${order ? COLUMNS[order.column].key : "r_low"} ${order?.dir}`));
    const found = sorted.filter(this.#test(arrays));
    this.root.classList.toggle("scored", "performance" in arrays);
    const data = found.slice(start, start + length).map((concept) => this.#row(arrays, concept));
    return { draw, data, recordsTotal: arrays.id.length, recordsFiltered: found.length };
  }

  /** DataTables reads a string as HTML, so each cell is a node. */
  #row(arrays, concept) {
    const button = this.catalogue.button(arrays, concept);
    if (arrays.fades?.[concept]) button.append(fadeMark());
    const special = {
      id: button,
      r_low: span(arrays.r_low?.[concept], arrays.r_high?.[concept]),
      class: this.catalogue.classes[arrays.class?.[concept]] ?? "–",
    };
    const cells = COLUMNS.map(({ key, format }) =>
      element("span", {}, special[key] ?? format(arrays[key]?.[concept])),
    );
    return Object.assign(cells, { concept });
  }
}
