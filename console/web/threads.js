// The list of threads, and one thread with its plan, points and box to reply.

import { call, newId, stream } from "./api.js";
import { approvalCard } from "./approvals.js";
import { composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { badge, button, empty, go, h, heading, link, paged, problem, redraw, risky, table } from "./dom.js";
import { count, when } from "./format.js";

const RUNNING = "THREAD_STATUS_RUNNING";
const REFRESH_MS = 150;
const WHILE_RUNNING_MS = 1500;

export const threadsPage = ({ path: [id], signal, me, agents }) => (id ? threadPage(id, signal, me) : listPage(signal, me, agents ?? []));

function listPage(signal, me, agents) {
  const begin = async ({ user, agent, prompt, attachments }) => {
    const { thread } = await call("CreateThread", { user, agent: agent ?? agents[0], request_id: newId() });
    try {
      await call("StartRun", { thread_id: thread.id, prompt, attachments, request_id: newId() });
    } catch (error) {
      // A refused prompt must not leave an empty thread behind. The service keeps one that is running after all.
      if (error.reason !== "unavailable") await call("DeleteThread", { thread_id: thread.id });
      throw error;
    }
    go("threads", thread.id);
  };
  const options = agents.map((name) => h("option", { selected: name === "default" }, name));
  const agent = agents.length > 1 && h("select", { name: "agent", "aria-label": "Agent" }, options);
  const user = !me.key && h("input", { name: "user", required: true, "aria-label": "User", placeholder: "User" });
  const load = (page_token) => call("ListThreads", { page_token }).then((page) => [page.threads, page.next_page_token]);
  const row = (thread) => [
    [link(thread.title || "(no prompt yet)", "threads", thread.id), thread.parent_id && h("span.muted", {}, " · task")],
    thread.user,
    thread.agent,
    badge(thread.status),
    count(thread.usage.input_tokens + thread.usage.output_tokens),
    when(thread.updated_at),
  ];
  const draw = (threads) =>
    threads.length ? table(["Thread", "User", "Agent", "Status", "Tokens", "Updated"], threads.map(row)) : empty("No threads yet", "Give the agent a task above.");
  return [heading("Threads"), composer("A task for a new thread", begin, user, agent), paged(signal, 2000, load, draw)];
}

function threadPage(id, signal, me) {
  const top = h("div.pinned");
  const side = h("aside.stack");
  const waiting = h("div.stack");
  const conversation = new Conversation(id, signal, () => soon(0));
  const change = (method, fields) => call(method, { thread_id: id, ...fields }).finally(() => soon());
  let timer = null;
  let isLoading = false;
  let isStale = false;
  let offset = null;

  function soon(delay = REFRESH_MS) {
    if (isLoading) isStale = true;
    else if (timer === null) timer = setTimeout(refresh, delay);
  }

  async function refresh() {
    [timer, isLoading, isStale] = [null, true, false];
    try {
      if (!signal.aborted) show(await conversation.load());
    } catch (error) {
      redraw(waiting, error.message, problem);
      isStale = error.reason === "unavailable";
      if (isStale) await new Promise((resolve) => setTimeout(resolve, WHILE_RUNNING_MS));
    }
    isLoading = false;
    if (isStale) soon();
  }

  function show({ thread, todos }) {
    redraw(top, [thread.title, thread.status], () => topOf(thread, change));
    redraw(side, [thread, todos], () => sideOf(thread, JSON.parse(todos), change));
    const cards = () => [thread.approvals.map((approval) => approvalCard(thread, approval, me, soon)), thread.error && problem(thread.error)];
    redraw(waiting, [thread.approvals, thread.error], cards);
    if (thread.status === RUNNING) setTimeout(soon, WHILE_RUNNING_MS - (Date.now() % WHILE_RUNNING_MS));
    if (offset !== null) return;
    offset = thread.run_offset;
    const onEvent = (event) => {
      offset = event.offset + 1;
      conversation.hear(event.type, JSON.parse(event.data));
      if (!event.type.endsWith("_delta")) soon();
    };
    stream("WatchThread", () => ({ thread_id: id, offset }), signal, onEvent).catch((error) => redraw(waiting, error.message, problem));
  }

  refresh();
  const reply = composer("Reply", ({ prompt, attachments }) => {
    conversation.followEnd();
    const isRunning = conversation.thread?.status === RUNNING;
    return change("StartRun", { prompt, attachments, request_id: newId(), when_busy: isRunning ? "WHEN_BUSY_ENQUEUE" : "WHEN_BUSY_UNSPECIFIED" });
  });
  return [top, h("div.thread", {}, h("div.stack", {}, conversation.element, waiting, reply), side)];
}

function topOf(thread, change) {
  const isBusy = [RUNNING, "THREAD_STATUS_WAITING"].includes(thread.status);
  const isStopped = ["THREAD_STATUS_FAILED", "THREAD_STATUS_CANCELLED", "THREAD_STATUS_TIMED_OUT"].includes(thread.status);
  const remove = () => call("DeleteThread", { thread_id: thread.id }).then(() => go("threads"));
  const actions = [
    isBusy && button("Cancel run", () => change("CancelRun")),
    isStopped && button("Go on", () => change("ResumeRun", { request_id: newId() })),
    thread.status !== RUNNING && risky("Delete", "The thread and its snapshots go for good, as does a branch's sandbox.", remove),
  ];
  return heading(thread.title || "New thread", badge(thread.status), h("div.actions", {}, actions));
}

function sideOf(thread, todos, change) {
  const section = (title, ...content) => h("section.card", {}, h("h2", {}, title), content);
  const facts = [
    ["User", thread.user],
    ["Agent", thread.agent],
    ["Sandbox", thread.sandbox_key && link(thread.sandbox_key, "sandboxes", thread.sandbox_key)],
    ["Task of", thread.parent_id && link("its parent", "threads", thread.parent_id)],
    ["Tokens in", `${count(thread.usage.input_tokens)} (${count(thread.usage.cache_read_tokens)} cached)`],
    ["Tokens out", count(thread.usage.output_tokens)],
  ];
  const point = ({ number, prompt, has_files }) => {
    const fields = () => ({ point: number, keep_files: !has_files, request_id: newId() });
    const consequence = has_files ? "The messages and all of the sandbox's files go back, and its processes end." : "The messages go back; the files stay.";
    const rewind = risky("Rewind", `${consequence} What is replaced is saved as a new point.`, () => change("RewindThread", fields()));
    const branch = button("Branch", () => change("BranchThread", fields()).then((reply) => go("threads", reply.thread.id)));
    return h("li", {}, h("span", {}, prompt ? `Before “${prompt}”` : "Before a rewind"), h("div.actions.small", {}, rewind, branch));
  };
  return [
    todos.length > 0 && section("Plan", h("ul.todos", {}, todos.map((todo) => h("li", { "data-status": todo.status }, todo.content)))),
    section("Details", h("dl", {}, facts.filter(([, value]) => value).map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]))),
    thread.points.length > 0 && section("Points", h("ul.points", {}, thread.points.toReversed().map(point))),
  ];
}
