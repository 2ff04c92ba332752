// Tokens and their cost, by user and model.

import { call } from "./api.js";
import { empty, fill, form, h, heading, meter, paged, redraw, table } from "./dom.js";
import { count, money } from "./format.js";

const PERIODS = { day: "today", month: "this month", total: "in all" };

function budgetCard({ budget, budget_tokens_used, budget_cost_used }) {
  if (!budget) return null;
  const meters = [meter("Tokens", budget_tokens_used, budget.tokens, count), meter("Cost", budget_cost_used, budget.cost, money)];
  return h("section.card", {}, h("h2", {}, `Budget, ${PERIODS[budget.period]}`), h("div.meters", {}, meters));
}

function row({ user, model, calls, usage, cost, unpriced_calls }) {
  const price = unpriced_calls === calls ? "No price" : [money(cost), unpriced_calls > 0 && ` and ${count(unpriced_calls)} calls with no price`];
  return [user || h("strong", {}, "All users"), model, count(calls), count(usage.input_tokens), count(usage.cache_read_tokens), count(usage.output_tokens), price];
}

export function spendingPage({ signal, me }) {
  const budget = h("div.stack");
  const results = h("div");
  const columns = ["User", "Model", "Calls", "Tokens in", "Of those, cached", "Tokens out", "Cost"];
  const draw = (rows) => (rows.length ? table(columns, rows.map(row)) : empty("Nothing has been spent", "Each call of a model is counted here."));
  const search = ({ user, since }) => {
    const load = async (page_token) => {
      const page = await call("GetSpending", { user, since: `${since}T00:00:00Z`, page_token });
      redraw(budget, { ...page, rows: null }, budgetCard);
      return [page.rows, page.next_page_token];
    };
    fill(results, paged(signal, 0, load, draw));
  };
  const since = `${new Date().toISOString().slice(0, 8)}01`;
  const fields = [
    !me.key && h("input", { name: "user", "aria-label": "User", placeholder: "User" }),
    h("input", { name: "since", type: "date", required: true, value: since, "aria-label": "Since, in UTC" }),
  ];
  search({ since });
  return [heading("Spending"), form("form.composer", search, fields, h("button.primary", {}, "Show")), budget, results];
}
