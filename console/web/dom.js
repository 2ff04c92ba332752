// Building blocks of the pages. Strings only ever become text nodes and attribute values.

import { words } from "./format.js";

const TOAST_MS = 8000;
const LONG_WORD = /[^ ]{21}/;

// `tag` may carry classes, as in "div.card.wide".
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  element.classList.add(...classes);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(key, value === true ? "" : value);
  }
  return fill(element, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// Redraws only when `data` has changed, so that focus, selection and typed text survive polling.
export function redraw(element, data, draw) {
  const json = JSON.stringify(data);
  if (element.drawn !== json) fill(element, draw(data));
  element.drawn = json;
}

export const route = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;
export const link = (text, ...parts) => h("a", { href: route(...parts) }, text);
export const go = (...parts) => location.assign(route(...parts));
export const badge = (status) => h("span.badge", { "data-status": words(status) }, words(status));
export const empty = (title, advice) => h("div.empty", {}, h("strong", {}, title), h("p", {}, advice));
export const problem = (message) => h("p.problem", { role: "alert" }, message);

export function heading(title, ...rest) {
  document.title = `${title} · Berth`;
  return h("header.heading", {}, h("h1", { tabindex: -1 }, title), ...rest);
}

export function toast(message) {
  const note = h("p.problem", {}, message);
  document.getElementById("toasts").append(note);
  setTimeout(() => note.remove(), TOAST_MS);
}

// Runs `action` with `control` disabled, and shows its failure.
async function attempt(control, action) {
  try {
    // The action starts before the control is disabled, so that its dialog can give the focus back.
    const work = action();
    control.disabled = work instanceof Promise;
    await work;
  } catch (error) {
    toast(error.message);
  } finally {
    control.disabled = false;
  }
}

export function button(text, action, kind = "plain") {
  return h(`button.${kind}`, { type: "button", onclick: (event) => attempt(event.currentTarget, action) }, text);
}

// `action` gets the values of the named fields.
export function form(tag, action, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    const values = Object.fromEntries(new FormData(event.target));
    attempt(event.target.querySelector("button:not([type])"), () => action(values, event.target));
  };
  return h(tag, { onsubmit }, children);
}

export function dialog(title, ...content) {
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, h("h2", {}, title), content);
  document.body.append(element);
  element.showModal();
  return element;
}

export function viewer(title, content) {
  const element = dialog(title, content, h("div.actions", {}, button("Close", () => element.close())));
  element.classList.add("wide");
}

// A button that asks before it does what cannot be undone.
export function risky(text, consequence, action) {
  return button(text, () => {
    const proceed = () => action().finally(() => element.close());
    const choices = h("div.actions", {}, button("Keep it", () => element.close()), button(text, proceed, "danger"));
    const element = dialog(`${text}?`, h("p", {}, consequence), choices);
  });
}

// A column is never narrower than its longest word, unless that word is so long that it has to be broken.
function cellOf(content) {
  const element = h("div", {}, content);
  element.classList.toggle("breaks", LONG_WORD.test(element.textContent));
  return element;
}

export function table(columns, rows) {
  const head = h("tr", {}, columns.map((name) => h("th", { scope: "col" }, name)));
  // On a narrow screen each row becomes a card, in which a cell is labelled with its column.
  const body = rows.map((cells) => h("tr", {}, cells.map((cell, at) => h("td", { "data-label": columns[at] }, cellOf(cell)))));
  return h("div.card.listing", {}, h("table", {}, h("thead", {}, head), h("tbody", {}, body)));
}

// `pages` has the name and the route of each tab.
export function tabs(pages, current) {
  const tab = ([name, parts]) => h("a", { href: route(...parts), "aria-current": name === current && "page" }, name);
  return h("div.tabs", {}, pages.map(tab));
}

export function saveAs(name, content) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

export function meter(name, used, limit, show = String) {
  const text = limit == null ? show(used) : `${show(used)} of ${show(limit)}`;
  const bar = limit != null && h("meter", { value: used, max: limit, low: limit * 0.75, high: limit * 0.9, optimum: 0, "aria-label": name });
  return h("div.meter", {}, h("span.muted", {}, name), h("strong", {}, text), bar);
}

// Keeps `element` drawn from `load` until `signal` aborts. Returns it, with a `refresh` method.
export function live(element, signal, everyMs, load, draw) {
  let latest = 0;
  element.refresh = async () => {
    const turn = ++latest;
    const loaded = await load().then((data) => ({ data }), (error) => ({ error: error.message }));
    if (turn === latest && !signal.aborted) redraw(element, loaded, ({ data, error }) => (error ? problem(error) : draw(data)));
  };
  fill(element, h("p.muted", {}, "Loading…"));
  (async () => {
    await element.refresh();
    while (everyMs && !signal.aborted) {
      await new Promise((resolve) => setTimeout(resolve, everyMs));
      if (!document.hidden && !signal.aborted) await element.refresh();
    }
  })();
  return element;
}

// A listing that grows by a page at a time. `load(token)` gives `[items, next token]`.
export function paged(signal, everyMs, load, draw) {
  let pages = 1;
  const loadAll = async () => {
    const all = { items: [], next: "" };
    for (let page = 0; page < pages && (page === 0 || all.next); page++) {
      const [items, next] = await load(all.next);
      all.items.push(...items);
      all.next = next;
    }
    return all;
  };
  const more = () => {
    pages++;
    return element.refresh();
  };
  const element = live(h("div.stack"), signal, everyMs, loadAll, ({ items, next }) => [draw(items), next && button("Show more", more)]);
  return element;
}
