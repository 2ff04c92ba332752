// The audit log.

import { call } from "./api.js";
import { empty, fill, form, h, heading, link, paged, table, tabs } from "./dom.js";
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

function agentRow({ at, action, user, thread_id, tool, arguments: given, outcome, decided_by, person, token_id, message }) {
  const who = action === "decision" && `${person || `token ${token_id}`} (${decided_by})`;
  return [when(at), h("span.badge", {}, action), link(user, "threads", thread_id), h("code", {}, `${tool} ${given}`), [outcome || "running", message && `: ${message}`], who];
}

function agentRecords(signal) {
  const results = h("div");
  const columns = ["When", "Action", "Thread of", "Call", "Outcome", "Decided by"];
  const draw = (records) => (records.length ? table(columns, records.map(agentRow)) : empty("No records match", "Decisions and calls of business tools appear here."));
  const search = (filter) => {
    const load = (page_token) => call("ListAgentAudit", { ...filter, page_token }).then((page) => [page.records, page.next_page_token]);
    fill(results, paged(signal, 0, load, draw));
  };
  search({});
  const field = h("input", { name: "user", type: "search", "aria-label": "User", placeholder: "User" });
  return [form("form.composer", search, field, h("button.primary", {}, "Search")), results];
}

export function auditPage({ path: [tab = "sandboxes"], signal, agents }) {
  const menu = agents && tabs(["sandboxes", "agents"].map((name) => [name, ["audit", name]]), tab);
  return [heading("Audit log"), menu, tab === "agents" ? agentRecords(signal) : sandboxRecords(signal)];
}

function sandboxRecords(signal) {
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
  return [form("form.composer", search, fields, h("button.primary", {}, "Search")), results];
}
