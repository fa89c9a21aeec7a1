// What is known about the concepts: the data of report/explorer.py.

const TOKENS = 5;

class Catalogue {
  static async open(data) {
    const [labels, family] = await unpack([data.labels, data.family]);
    return Object.assign(new Catalogue(), data, { labels, family });
  }

  /** A set's arrays and lists, by its place in `sets`. */
  columns = once((place) => unpack(this.sets[place].columns));

  tokens(concept) {
    const places = this.labels.tokens.subarray(TOKENS * concept, TOKENS * (concept + 1));
    return [...places].filter((place) => place >= 0).map((place) => this.labels.vocabulary[place]);
  }

  label(concept) {
    const given = this.labels.given[concept];
    if (given) return element("bdi.given", {}, given);
    const tokens = this.tokens(concept).map((token) => element("bdi", {}, token));
    return element("span.tokens", {}, tokens.length ? tokens : element("i", {}, "never fires"));
  }

  button(concept) {
    const id = element("span.id", {}, concept);
    return element("button.concept", { dataset: { concept } }, id, this.label(concept));
  }

  #lowerCase = once(() => this.labels.vocabulary.map((token) => token.toLowerCase()));

  /** A test for the concepts whose id, tokens or label hold every word of the query. */
  matcher(query) {
    const { tokens, given } = this.labels;
    const tests = query.toLowerCase().split(/\s+/).filter(Boolean).map((word) => {
      const holds = this.#lowerCase().map((token) => token.includes(word));
      const id = /^#?\d+$/.test(word) ? Number(word.replace("#", "")) : -1;
      return (concept) => {
        for (let i = TOKENS * concept; i < TOKENS * (concept + 1); i++) {
          if (tokens[i] >= 0 && holds[tokens[i]]) return true;
        }
        return concept === id || given[concept]?.toLowerCase().includes(word);
      };
    });
    return (concept) => tests.every((test) => test(concept));
  }
}
