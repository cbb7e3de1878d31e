// The data, and how it is put into words. Times are nanoseconds, except in the report's `_us` fields.

const byId = (id) => document.getElementById(id);
const { report, timeline } = JSON.parse(byId("data").textContent);

const ON_PATH = "#c62828";
// In the order in which they come within a gap.
const CAUSES = [
  { key: "batch_us", name: "batch", color: "#5b8fd9" },
  { key: "admission_us", name: "admission", color: "#4aa3a2" },
  { key: "copy_us", name: "copy", color: "#8e6fc1" },
  { key: "busy_device_us", name: "busy device", color: "#f0a630" },
  { key: "dependency_us", name: "dependency", color: "#9aa4b2" },
];

// Strings become text nodes, so a name can never be markup.
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function time(nanos, digits = 4) {
  const [unit, size] = [["s", 1e9], ["ms", 1e6], ["µs", 1e3]].find(([, size]) => Math.abs(nanos) >= size) ?? ["ns", 1];
  return nanos === 0 ? "0" : `${Number((nanos / size).toPrecision(digits))} ${unit}`;
}

const micros = (us) => time(us * 1e3);
const percent = (part) => `${Math.round(100 * part) || 0}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const hasSeveralNets = report.trace.nets.length > 1;
const netWords = (net) => (hasSeveralNets ? `${net || "unnamed net"}, ` : "");
const opWords = (ops, type, name) => `${ops.length ? `op ${ops.join(", ")}: ` : ""}${type} ${name}`;
