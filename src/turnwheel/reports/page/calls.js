// One tool call: a line that opens to its arguments and output, and under it whatever it changed, asked or called.

const RUNTIME_ANSWER = /^\[(refused|invalid call|interrupted|outcome unknown)\]/;
const SUBJECTS = ["cmd", "pattern", "path", "url", "query", "task", "question", "prompt", "code", "name"];
const SHELL_TOOLS = ["exec_command", "write_stdin"];
const LIVE_OUTPUT_CHARS = 4000;
const OPEN_DIFF_LINES = 40;
const BOXES = { completed: "☑", in_progress: "▸" };

function parsedObject(text) {
  try {
    const value = JSON.parse(text || "{}");
    return value?.constructor === Object ? value : { arguments: text };
  } catch {
    return { arguments: text };
  }
}

/** The shell tools answer with one JSON object, which is easier to read taken apart. */
function unpacked({ name, output }) {
  const result = SHELL_TOOLS.includes(name) ? parsedObject(output) : {};
  if (typeof result.output !== "string") return [output];
  return [result.output, result.exit_code ? `exit ${result.exit_code}` : result.status !== "completed" && `${result.status}`];
}

class CallView {
  constructor(name, args, timeline) {
    Object.assign(this, { args, timeline, output: "", advice: "", images: [], startedAt: null });
    this.subject = el("span.subject");
    this.status = el("span.status");
    this.inside = el("div.inside");
    this.details = el("details", el("summary", el("b", oneLine(name, 80)), this.subject, this.status), this.inside);
    this.details.addEventListener("toggle", () => this.fill());
    this.below = el("div.below");
    this.element = el("div.call", this.details, this.below);
    this.show("not started");
  }

  show(status, fact = status) {
    const subject = SUBJECTS.map((key) => this.args[key]).find((value) => typeof value === "string");
    const all = Object.keys(this.args).length ? JSON.stringify(this.args) : "";
    this.subject.textContent = visible(oneLine(subject ?? all));
    this.status.textContent = fact;
    this.element.dataset.status = status;
    this.fill();
  }

  fill() {
    if (!this.details.open) return;
    const field = (label, text) => el("div.field", el("span.label", label), block(text));
    const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));
    this.inside.replaceChildren(
      ...Object.entries(this.args).map(([name, value]) => field(name, asText(value))),
      ...Object.entries({ output: this.output, advice: this.advice }).filter(([, text]) => text).map((each) => field(...each)),
      ...this.images.map((image) => this.timeline.image(image)),
    );
  }

  start(event) {
    Object.assign(this, { args: event.arguments, startedAt: event.at });
    this.show("running");
  }

  stream(text) {
    this.live ??= this.below.appendChild(el("pre.live"));
    this.output = (this.output + text).slice(-LIVE_OUTPUT_CHARS);
    this.live.textContent = visible(this.output.replace(ESCAPE_SEQUENCE, ""));
    this.live.scrollTop = this.live.scrollHeight;
  }

  finish(event) {
    this.live?.remove();
    const [output, remark] = unpacked(event);
    Object.assign(this, { output, advice: event.advice ?? "", images: event.images ?? [] });
    const answered = event.is_error && !event.fence && RUNTIME_ANSWER.exec(event.output)?.[1];
    const status = answered || (event.is_error ? "error" : "ok");
    this.show(status, joined(status !== "ok" && status, remark, this.startedAt && duration(event.at - this.startedAt)));
    if (event.is_error) this.below.append(el("p.reason", oneLine(output.replace(RUNTIME_ANSWER, ""), 300)));
    const { diff, plan } = event.details ?? {};
    if (diff && typeof diff === "string") this.below.append(this.change(diff));
    const line = (task) => `${BOXES[task?.status] ?? "☐"} ${task?.text}`;
    if (Array.isArray(plan)) this.below.append(el("pre.plan", plan.map(line).join("\n")));
  }

  amend(event) {
    this.advice = `${this.advice}\n${event.advice}`.trim();
    this.below.append(el("p.reason", oneLine(event.advice, 300)));
    if (event.is_error) this.show("error");
  }

  change(diff) {
    const lines = diff.split("\n").slice(2);
    const [added, removed] = ["+", "-"].map((sign) => lines.filter((line) => line[0] === sign).length);
    const summary = ["diff ", el("span.added", `+${added}`), " ", el("span.removed", `−${removed}`)];
    const view = disclosure("details.change", summary, () => [diffView(diff)]);
    view.open = lines.length <= OPEN_DIFF_LINES;
    return view;
  }
}
