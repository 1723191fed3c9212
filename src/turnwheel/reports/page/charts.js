// A value for each step, as one SVG path however many steps there are.

const CHARTS = [
  { title: "Context", kind: "context", mark: "compacted", value: (step) => step.tokens, format: (n) => `${compact(n)} tokens` },
  { title: "Cost", kind: "cost", value: (step) => step.cost, format: dollars, empty: "No price is known" },
  { title: "Cache hits", kind: "cache", mark: "cacheBreak", value: (step) => step.cached / (step.tokens || 1), format: percent, top: 1, empty: "None" },
];
const MARKS = { compacted: "compacted", cacheBreak: "cache break" };
const LEAST_COLUMNS = 12;
const MOST_SEPARATE_BARS = 120;

function svg(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

class Chart {
  /** `onPoint` gets the index of the step that is pointed at, or null, and `onPick` that of the one that is chosen. */
  constructor(spec, steps, onPoint, onPick) {
    Object.assign(this, { spec, steps, pointed: null, readout: el("span.readout") });
    this.bars = svg("path", { class: "bars" });
    this.marks = svg("path", { class: "marks" });
    this.cursor = svg("path", { class: "cursor" });
    this.plot = svg("svg", { preserveAspectRatio: "none", role: "img", tabindex: 0, "aria-label": `${spec.title} by step` });
    this.plot.append(this.bars, this.marks, this.cursor);
    this.axis = el("div.axis");
    this.element = el(`figure.${spec.kind}`, el("figcaption", el("b", spec.title), this.readout), this.plot, this.axis);

    const within = (index) => Math.max(0, Math.min(steps.length - 1, index));
    const under = ({ clientX }) => {
      const { left, width } = this.plot.getBoundingClientRect();
      return within(Math.floor(((clientX - left) / width) * this.columns));
    };
    this.plot.addEventListener("pointermove", (event) => onPoint(under(event)));
    this.plot.addEventListener("pointerleave", () => onPoint(null));
    this.plot.addEventListener("click", (event) => onPick(under(event)));
    this.plot.addEventListener("keydown", ({ key }) => {
      const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (move) onPoint(within((this.pointed ?? -1) + move));
      if (key === "Enter" && this.pointed !== null) onPick(this.pointed);
    });
  }

  draw() {
    const { spec, steps } = this;
    const values = steps.map(spec.value);
    this.peak = values.reduce((most, value) => Math.max(most, value), 0);
    this.columns = Math.max(LEAST_COLUMNS, steps.length);
    const top = spec.top ?? (this.peak || 1);
    const width = steps.length > MOST_SEPARATE_BARS ? 1 : 0.8;
    const bar = (value, at) => `M${at} 100V${(100 - (100 * value) / top).toFixed(2)}h${width}V100Z`;
    this.plot.setAttribute("viewBox", `0 0 ${this.columns} 100`);
    this.bars.setAttribute("d", values.map(bar).join(""));
    this.marks.setAttribute("d", steps.map((step, at) => (step[spec.mark] ? `M${at} 0V100` : "")).join(""));
    const marked = steps.some((step) => step[spec.mark]);
    this.axis.replaceChildren(el("span", count(steps.length, "step")), el("span.legend", marked && `┆ ${MARKS[spec.mark]}`));
    this.point(this.pointed);
  }

  point(index) {
    const { spec, peak } = this;
    const step = this.steps[index];
    this.pointed = index;
    this.cursor.setAttribute("d", step ? `M${index + 0.4} 0V100` : "");
    if (!peak && spec.empty) this.readout.textContent = spec.empty;
    else if (!step) this.readout.textContent = `at most ${spec.format(peak)}`;
    else this.readout.textContent = joined(`step ${index + 1}`, spec.format(spec.value(step)), step[spec.mark] && MARKS[spec.mark]);
  }
}
