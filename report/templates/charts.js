// Draws each figure with Plotly while it is near the screen.

const STYLE = getComputedStyle(document.documentElement);
const colour = (name) => STYLE.getPropertyValue(`--${name}`);
const AXIS = {
  gridcolor: colour("line"),
  zeroline: false,
  automargin: true,
  ticklabelstandoff: 4,
  title: { standoff: 8, font: { size: 12, color: colour("soft") } },
};
const template = () => ({
  layout: {
    font: { family: STYLE.fontFamily, size: 12, color: colour("ink") },
    margin: { l: 8, r: 12, t: 8, b: 8 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    barmode: "overlay",
    hovermode: "closest",
    // On a touch screen, a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: AXIS,
    yaxis: AXIS,
  },
});
const CONFIG = { responsive: true, displayModeBar: false };

const hasWebGl = once(() => Boolean(document.createElement("canvas").getContext("webgl")));

async function plot(target, data, layout) {
  const Plotly = await library("plotly");
  for (const trace of data) {
    if (trace.type === "scattergl" && !hasWebGl()) trace.type = "scatter";
  }
  // Left alone, Plotly labels the steps between powers of ten with bare digits.
  for (const axis of [layout.xaxis, layout.yaxis]) {
    const [low, high] = axis.range ?? [0, 7];
    if (axis.type === "log") axis.dtick = high - low > 2 ? Math.ceil((high - low) / 7) : "D2";
  }
  await Plotly.react(target, data, { ...layout, template: template() }, CONFIG);
}

function watchFigures(catalogue, openConcept) {
  const tip = document.getElementById("tip");

  function listen(chart, place, set) {
    const conceptOf = ({ points: [point] }) => point.data.customdata?.[point.pointNumber];
    chart.on("plotly_click", (event) => {
      if (conceptOf(event) !== undefined) openConcept(conceptOf(event), place);
    });
    chart.on("plotly_hover", (event) => {
      if (conceptOf(event) === undefined) return;
      tip.replaceChildren(catalogue.button(set, conceptOf(event)));
      tip.hidden = false;
      const left = Math.min(event.event.clientX + 12, innerWidth - tip.offsetWidth - 8);
      Object.assign(tip.style, { left: `${left}px`, top: `${event.event.clientY + 14}px` });
    });
    chart.on("plotly_unhover", () => (tip.hidden = true));
  }

  async function draw(figure) {
    const frames = await unpack(JSON.parse(figure.dataset.frames));
    const frame = await unpack(frames[figure.querySelector(".slider input")?.value ?? 0]);
    const place = Number(figure.closest("[data-of]")?.dataset.of ?? 0);
    for (const [i, chart] of figure.querySelectorAll(".chart").entries()) {
      const isNew = !chart.data;
      await plot(chart, frame[i].data, frame[i].layout);
      if (isNew) listen(chart, place, await catalogue.set(place));
    }
    figure.classList.add("drawn");
  }

  // A browser keeps only a few WebGL contexts, so those of figures out of sight are given back.
  function release(figure) {
    for (const chart of figure.querySelectorAll(".chart:has(canvas)")) {
      const contexts = [...chart.querySelectorAll("canvas")].map((c) => c.getContext("webgl"));
      window.Plotly.purge(chart);
      contexts.forEach((context) => context?.getExtension("WEBGL_lose_context")?.loseContext());
      figure.classList.remove("drawn");
    }
  }

  let queue = Promise.resolve();
  const inTurn = (work) => (queue = queue.then(work).catch(reportError));
  const near = new Set();
  const update = (figure) => {
    if (!near.has(figure)) return release(figure);
    if (!figure.classList.contains("drawn")) return draw(figure);
    // The window may have changed its size while the figure was hidden.
    for (const chart of figure.querySelectorAll(".chart")) {
      if (chart.clientWidth) window.Plotly.Plots.resize(chart);
    }
  };
  const observer = new IntersectionObserver(
    (entries) => {
      for (const { target, isIntersecting } of entries) {
        near[isIntersecting ? "add" : "delete"](target);
        inTurn(() => update(target));
      }
    },
    { rootMargin: "300px" },
  );
  for (const figure of document.querySelectorAll("figure[data-frames]")) {
    observer.observe(figure);
    figure.querySelector(".slider input")?.addEventListener("input", ({ target }) => {
      figure.querySelector("output").value = JSON.parse(target.dataset.titles)[target.value];
      inTurn(() => draw(figure));
    });
  }
}
