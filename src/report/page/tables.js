// The headline figures and the tables.

const ROWS_AT_ONCE = 200;
const whole = report.trace;

document.title = byId("title").textContent = `${report.net || "Unnamed net"}, run ${report.run}`;
byId("about").textContent = [
  whole.simulated && "Simulated times",
  whole.runs > 1 && `The trace has ${counted(whole.runs, "run")} ` +
    (hasSeveralNets ? `of ${whole.nets.length} nets` : `with a median of ${micros(whole.median_us)}`),
  whole.failed_runs > 0 && `${counted(whole.failed_runs, "run")} failed`,
  whole.dropped_events > 0 && `${counted(whole.dropped_events, "event")} dropped`,
  report.id,
].filter(Boolean).join(" · ");
Object.assign(byId("error"), { hidden: report.error === null, textContent: `The run failed: ${report.error}` });

for (const [us, words] of [
  [report.makespan_us, `in all, on ${counted(report.workers, "CPU worker")}`],
  [report.working_us, `in the critical path's ${hasSeveralNets ? counted(report.path.length, "step") : counted(report.critical_path.length, "op")}`],
  [report.best_time_us, "at best, with more workers"],
  [report.renaming_saves_us, "would be saved by renaming"],
]) {
  byId("figures").append(element("div", element("b", micros(us)), words));
}

const shares = [["ops on the path", ON_PATH, report.working_us], ...CAUSES.map((c) => [c.name, c.color, report.gaps[c.key]])];
for (const [name, color, us] of shares) {
  const swatch = element("i");
  swatch.style.background = color;
  byId("legend").append(element("span", swatch, `${name}: ${micros(us)} (${percent(us / report.makespan_us)})`));
}

// A column is a heading and what to show of an item. A heading that ends in `>` is for numbers.
function addTable(title, items, columns, select) {
  if (items.length === 0) return;
  const line = (tag, textOf) =>
    element("tr", ...Object.entries(columns).map(([heading, shown]) => {
      const text = String(textOf(heading.replace(">", ""), shown));
      return Object.assign(element(tag, text), { title: text, className: heading.endsWith(">") ? "number" : "" });
    }));
  const [body, more] = [element("tbody"), element("button")];
  more.onclick = () => {
    for (const item of items.slice(body.rows.length, body.rows.length + ROWS_AT_ONCE)) {
      const row = body.appendChild(line("td", (_, shown) => shown(item)));
      if (!select) continue;
      Object.assign(row, { tabIndex: 0, onclick: () => select(item) });
      row.addEventListener("keydown", (event) => event.key === "Enter" && select(item));
    }
    more.textContent = `Show more (${counted(items.length - body.rows.length, "row")} left)`;
    more.hidden = body.rows.length === items.length;
  };
  more.onclick();
  const table = element("table", element("thead", line("th", (heading) => heading)), body);
  const rows = Object.assign(element("div", table, more), { className: "rows" });
  byId("tables").append(element("section", element("h2", title), rows));
}

const gapOf = (step) => CAUSES.reduce((sum, cause) => sum + step.gap[cause.key], 0);
const gapWords = (step) =>
  CAUSES.filter((cause) => step.gap[cause.key] > 0).map((cause) => `${cause.name} ${micros(step.gap[cause.key])}`).join(", ");

addTable("Critical path by net and device", hasSeveralNets ? report.parts : [], {
  net: (part) => part.net,
  device: (part) => part.device,
  "in ops>": (part) => micros(part.working_us),
  "gaps before them": gapWords,
});
addTable("Critical path", report.path, {
  ...(hasSeveralNets && { net: (step) => step.net, "run>": (step) => step.run }),
  op: (step) => step.ops.join(", "),
  type: (step) => step.type,
  name: (step) => step.name,
  device: (step) => step.device,
  "start>": (step) => micros(step.start_us),
  "time>": (step) => micros(step.duration_us),
  "gap before": gapWords,
  "held by reused name": (step) => step.reused_name ?? "",
}, (step) => {
  showAround((step.start_us - gapOf(step)) * 1e3, (step.start_us + step.duration_us) * 1e3, 0.25);
  canvas.scrollIntoView({ block: "nearest" });
});

const groupColumns = (heading) => ({
  [heading]: (group) => group.name,
  "ops>": (group) => group.count,
  "time>": (group) => micros(group.total_us),
  "on the path>": (group) => micros(group.on_path_us),
});
addTable("Time per op type", report.op_types, groupColumns("type"));
addTable("Devices", report.devices, {
  device: (load) => load.device,
  "busy>": (load) => micros(load.busy_us),
  "copying>": (load) => micros(load.copying_us),
  "load>": (load) => percent(load.load),
  "load, all runs>": (load) => percent(whole.devices.find((other) => other.device === load.device)?.load),
});
addTable("Nets", hasSeveralNets ? whole.nets : [], {
  net: (net) => net.name,
  "runs>": (net) => net.runs,
  "failed>": (net) => net.failed_runs,
  "median>": (net) => micros(net.median_us),
});
addTable("Waits caused only by a reused name", report.reused_names, {
  name: (wait) => wait.blob,
  "op>": (wait) => wait.op ?? "",
  "waited for op>": (wait) => wait.waited_for ?? "",
  "held up by>": (wait) => micros(wait.delay_us),
});
addTable("Time per shard", report.shards, groupColumns("shard"));
