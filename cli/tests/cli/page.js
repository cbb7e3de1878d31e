// What the page's tests do to it, as a user would. A place on the timeline is a part of its width, and a row.

const text = (selector) => document.querySelector(selector).textContent;
const count = (selector) => document.querySelectorAll(selector).length;
const click = (id) => document.getElementById(id).click();

function column(title, index) {
  const section = [...document.querySelectorAll("section")].find((it) => it.firstElementChild.textContent === title);
  return [...section.querySelectorAll("tbody tr")].map((row) => row.cells[index].textContent);
}

function send(Kind, type, part, row, more = {}) {
  const box = canvas.getBoundingClientRect();
  const place = { clientX: box.left + GUTTER + part * (box.width - GUTTER), clientY: box.top + topOf(row + 0.5) };
  canvas.dispatchEvent(new Kind(type, { bubbles: true, cancelable: true, ...place, ...more }));
}

const wheel = (part, deltaY) => send(WheelEvent, "wheel", part, 0, { deltaY });

function hover(part, row) {
  send(PointerEvent, "pointermove", part, row);
  return document.getElementById("tip").hidden ? "" : text("#tip");
}

function drag(from, to) {
  for (const [type, part] of [["pointerdown", from], ["pointermove", to], ["pointerup", to]]) send(PointerEvent, type, part, 0);
}

// Counts the boxes and outlines that `act` draws.
function drawing(act) {
  const calls = { fillRect: 0, rect: 0 };
  for (const name in calls) pen[name] = () => calls[name]++;
  act();
  for (const name in calls) delete pen[name];
  return calls;
}

function reply(visit) {
  let result;
  try {
    result = visit();
  } catch (error) {
    result = String(error);
  }
  const textContent = JSON.stringify(result).replaceAll("<", "\\u003c");
  document.head.append(Object.assign(document.createElement("script"), { id: "reply", type: "text/plain", textContent }));
}
