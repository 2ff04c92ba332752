// Calls that wait for a person.

import { call, newId } from "./api.js";
import { argumentFields, parseArguments } from "./arguments.js";
import { button, dialog, empty, form, h, heading, link, live } from "./dom.js";
import { when } from "./format.js";
import { NamedFiles } from "./named-files.js";

const ASKING = {
  edit: { title: "Edit", label: "Arguments, as JSON", submit: "Run with these" },
  reject: { title: "Reject", label: "Reason, if any", submit: "Reject the call" },
  respond: { title: "Respond", label: "What the agent gets as the result", submit: "Send" },
};

export async function waitingThreads() {
  const request = { status: "THREAD_STATUS_WAITING", page_size: 1000 };
  const threads = [];
  do {
    const page = await call("ListThreads", request);
    threads.push(...page.threads);
    request.page_token = page.next_page_token;
  } while (request.page_token);
  return threads;
}

export function approvalCard(thread, approval, me, onDecided, origin) {
  const decide = async (choice) => {
    await call("ResumeRun", { thread_id: thread.id, decisions: [{ approval_id: approval.id, ...choice }], request_id: newId() });
    await onDecided();
  };
  const ask = (kind) => {
    const { title, label, submit } = ASKING[kind];
    const field = h("textarea.code", { name: kind, rows: 8, required: kind !== "reject" }, kind === "edit" && JSON.stringify(parseArguments(approval.arguments), null, 2));
    const choices = h("div.actions", {}, button("Back", () => element.close()), h("button.primary", {}, submit));
    const send = (values) => decide(values).then(() => element.close());
    const element = dialog(`${title} ${approval.tool}`, form("form.stack", send, h("label", {}, label, field), choices));
  };
  const choices = approval.allowed.map((kind) =>
    kind === "approve" ? button("Approve", () => decide({ approve: true }), "primary") : ASKING[kind] && button(ASKING[kind].title, () => ask(kind)),
  );
  return h(
    "section.card.approval",
    { "aria-label": `Approval of ${approval.tool}` },
    h("div.row", {}, h("strong", {}, [...approval.subagents, approval.tool].join(" › ")), h("span.muted", {}, approval.description)),
    origin,
    argumentFields(approval.tool, approval.arguments, new NamedFiles(thread.id)),
    approval.needs_reviewer && me.key ? h("p.muted", {}, "This waits for a reviewer.") : h("div.actions", {}, choices),
  );
}

export function approvalsPage({ signal, me }) {
  const cards = (thread) => {
    const origin = () => h("p.muted", {}, `${thread.user} · `, link(thread.title || thread.id, "threads", thread.id), ` · ${when(thread.updated_at)}`);
    return thread.approvals.map((approval) => approvalCard(thread, approval, me, inbox.refresh, origin()));
  };
  const draw = (threads) => (threads.length ? threads.map(cards) : empty("Nothing waits for you", "A call that needs approval appears here."));
  const inbox = live(h("div.stack"), signal, 2000, waitingThreads, draw);
  return [heading("Approvals"), inbox];
}
