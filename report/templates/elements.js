// Builds elements and formats figures. Text only ever enters the page as text nodes.

/** `element("td.words", {title}, ...children)`. Children that are false or null are left out. */
function element(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  const { dataset, ...others } = properties ?? {};
  made.classList.add(...classes);
  Object.assign(made, others);
  Object.assign(made.dataset, dataset);
  made.append(...children.flat().filter((child) => child || child === 0));
  return made;
}

const known = (format) => (value) =>
  value === undefined || Number.isNaN(value) ? "–" : format(value);

const count = known((value) => value.toLocaleString("en"));
const percent = known((value) => `${Math.round(100 * value)}%`);
const significant = known((value) => value.toLocaleString("en", { maximumSignificantDigits: 3 }));
const qValue = known((value) => (value < 0.0005 ? "<0.001" : value.toFixed(3)));
const signed = known((value) => {
  const size = Number.isFinite(value) ? Math.abs(value).toFixed(2) : "∞";
  return (value < 0 && size !== "0.00" ? "−" : "+") + size;
});
const span = (low, high) => (low <= high ? `${signed(low)} to ${signed(high)}` : "–");

const chips = (tokens) =>
  element("span.tokens", {}, tokens.length ? tokens : element("i", {}, "never fires"));
const fadeMark = () => document.querySelector("header .fades").cloneNode(true);
