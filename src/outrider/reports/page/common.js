// What every part of the page uses. Text only ever enters the page as text nodes and attribute values.

const run = JSON.parse(document.getElementById("data").textContent);
const ROWS_PER_PAGE = 200;

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null) element.setAttribute(name, value);
  }
  for (const child of children.flat(2)) if (child != null && child !== false) element.append(child);
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const section = (id, title, ...children) => html("section", { id }, html("h2", {}, title), ...children);
const badge = (label, kind = label) => html("span", { class: `badge ${kind}` }, label);
const key = (label, attributes) => html("span", {}, html("i", attributes), label);
const legend = (...keys) => html("div", { class: "legend" }, ...keys);

const natural = new Intl.Collator("en", { numeric: true }).compare;
const count = (value) => value.toLocaleString("en");
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);

function number(value, digits = 4) {
  const size = Math.abs(value);
  return size >= 1000 && size < 1e12 ? count(Math.round(value)) : String(Number(value.toPrecision(digits)));
}

function duration(seconds) {
  if (seconds > 0 && seconds < 1) return `${Math.round(seconds * 1000)}ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))}s`;
  const whole = Math.round(seconds);
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "m"], [whole % 60, "s"]];
  const first = parts.findIndex(([amount]) => amount >= 1);
  const shown = parts.slice(first, first + 2).filter(([amount]) => amount >= 1);
  return shown.map(([amount, unit]) => Math.floor(amount) + unit).join("");
}

// Shows `describe(x, y)` beside the pointer. x and y are in the drawing's own units.
const tip = document.body.appendChild(html("div", { id: "tip", hidden: "" }));
function withTip(drawing, describe, onLeave) {
  const pointermove = (event) => {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(drawing.getScreenCTM().inverse());
    tip.textContent = describe(point.x, point.y) ?? "";
    tip.hidden = !tip.textContent;
    tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(event.clientY + 16, innerHeight - tip.offsetHeight - 6)}px`;
  };
  const pointerleave = () => {
    tip.hidden = true;
    onLeave?.();
  };
  return fill(drawing, { pointermove, pointerleave }, []);
}

// A sortable table that builds only the rows on show.
// A column has a `title`, `cell(item)`, and may have `by(item)` to sort on and a `style`.
function table(columns, onOpen) {
  const body = html("tbody");
  const more = html("button", { class: "more", click: () => extend() });
  const empty = html("p", { class: "muted empty" }, "Nothing matches.");
  const headings = columns.map((column) =>
    html("th", { class: column.style },
      column.by ? html("button", { click: () => sortBy(column) }, column.title) : column.title));
  const element = html("div", { class: "scroll" },
    html("table", {}, html("thead", {}, html("tr", {}, headings)), body), more, empty);
  let items = [], sorted = [], shown = 0, order = null;

  function row(item) {
    const cells = columns.map((column) => html("td", { class: column.style }, column.cell(item)));
    if (!onOpen) return html("tr", {}, cells);
    const click = (event) => onOpen(item, event.currentTarget);
    const keydown = (event) => event.key === "Enter" && click(event);
    return html("tr", { tabindex: 0, click, keydown }, cells);
  }

  function extend() {
    body.append(...sorted.slice(shown, (shown += ROWS_PER_PAGE)).map(row));
    more.hidden = shown >= sorted.length;
    more.textContent = `Show more (${count(sorted.length - shown)} left)`;
  }

  function sortBy(column) {
    order = { column, sign: order?.column === column ? -order.sign : column.style === "number" ? -1 : 1 };
    headings.forEach((heading) => heading.removeAttribute("aria-sort"));
    headings[columns.indexOf(column)].setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
    show(items);
  }

  function show(newItems) {
    sorted = items = newItems;
    if (order) {
      const compare = (a, b) => (typeof a === "string" ? natural(a, b) : a - b);
      const keyed = items.map((item) => [order.column.by(item), item]);
      sorted = keyed.sort(([a], [b]) => order.sign * compare(a, b)).map(([, item]) => item);
    }
    shown = element.scrollTop = 0;
    empty.hidden = items.length > 0;
    body.replaceChildren();
    extend();
  }

  return { element, show };
}
