// The audit log.

import { call } from "./api.js";
import { empty, fill, form, h, heading, link, paged, table } from "./dom.js";
import { when } from "./format.js";

const ACTIONS = [
  ["", "Every action"],
  ["command", "Commands"],
  ["egress.blocked", "Blocked connections"],
  ["egress.connect", "Allowed connections"],
  ["denied", "Denied calls"],
];

function row({ at, action, key, detail, outcome }) {
  const isRefusal = action === "egress.blocked" || action === "denied";
  const kind = h("span.badge", { "data-status": isRefusal ? "failed" : "" }, action);
  return [when(at), kind, key && link(key, "sandboxes", key), h("code", {}, detail), outcome];
}

export function auditPage({ signal }) {
  const results = h("div");
  const draw = (records) =>
    records.length ? table(["When", "Action", "Key", "Detail", "Outcome"], records.map(row)) : empty("No records match", "Try a wider search.");
  const search = (filter) => {
    const load = (page_token) => call("ListAudit", { ...filter, page_token }).then((page) => [page.records, page.next_page_token]);
    fill(results, paged(signal, 0, load, draw));
  };
  const onchange = (event) => event.target.form.requestSubmit();
  const fields = [
    h("input", { name: "contains", type: "search", "aria-label": "Text", placeholder: "Text in a command, path or host" }),
    h("input", { name: "key", "aria-label": "Key", placeholder: "Key" }),
    h("select", { name: "action", "aria-label": "Action", onchange }, ACTIONS.map(([value, name]) => h("option", { value }, name))),
  ];
  search({});
  return [heading("Audit log"), form("form.composer", search, fields, h("button.primary", {}, "Search")), results];
}
