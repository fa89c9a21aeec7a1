// What is known about the concepts: the data of report/explorer.py.

const TOKENS = 5;

class Catalogue {
  static async open(data) {
    const [labels, family] = await unpack([data.labels, data.family]);
    return Object.assign(new Catalogue(), data, { labels, family, byModel: new Set(labels.byModel) });
  }

  /** A set's arrays and lists, by its place in `sets`. The reference is the first. */
  set = once(async (place) => {
    const { columns, ...facts } = this.sets[place];
    const own = { ...facts, ...(await unpack(columns)) };
    return Object.assign(own, { reference: place ? await this.set(0) : own });
  });

  tokens({ tokens }, concept) {
    const places = tokens.subarray(TOKENS * concept, TOKENS * (concept + 1));
    return [...places].filter((place) => place >= 0).map((place) => this.labels.vocabulary[place]);
  }

  /** The side whose tokens name a concept: the one that holds more of it. */
  #richer(set, concept) {
    return set.chi[concept] >= set.reference.chi[concept] ? set : set.reference;
  }

  given(concept) {
    const text = this.labels.given[concept];
    return text && element(this.byModel.has(concept) ? "bdi.given.by-model" : "bdi.given", {}, text);
  }

  #label(set, concept) {
    if (this.labels.given[concept]) return this.given(concept);
    const tokens = this.tokens(this.#richer(set, concept), concept);
    return chips(tokens.map((token) => element("bdi", {}, token)));
  }

  button(set, concept) {
    const id = element("span.id", {}, concept);
    return element("button.concept", { dataset: { concept } }, id, this.#label(set, concept));
  }

  #lowerCase = once(() => this.labels.vocabulary.map((token) => token.toLowerCase()));

  /** A test for the concepts whose id, tokens or label hold every word of the query. */
  matcher(set, query) {
    const words = query.toLowerCase().split(/\s+/).filter(Boolean);
    const tests = words.map((word) => {
      const holds = this.#lowerCase().map((token) => token.includes(word));
      const id = /^#?\d+$/.test(word) ? Number(word.replace("#", "")) : -1;
      return (concept) => {
        const { tokens } = this.#richer(set, concept);
        for (let i = TOKENS * concept; i < TOKENS * (concept + 1); i++) {
          if (tokens[i] >= 0 && holds[tokens[i]]) return true;
        }
        return concept === id || this.labels.given[concept]?.toLowerCase().includes(word);
      };
    });
    return (concept) => tests.every((test) => test(concept));
  }
}
