// A sandbox's commands, and the live output of one.

import { call, stream } from "./api.js";
import { badge, empty, fill, h, link, live, paged, problem, risky, table } from "./dom.js";
import { bytesOf, size, when } from "./format.js";

const SHOWN_PROCESSES = 50;
const SHOWN_PIECES = 2000;
const REPLAY_BYTES = 256 << 10;
// biome-ignore lint/suspicious/noControlCharactersInRegex: this is what an escape sequence begins with
const ESCAPES = /\x1b\[[0-9;?]*[A-Za-z]/g;

function ending(end) {
  if (!end) return badge("running");
  return end.exit_code == null ? badge(end.kind) : h("span.badge", { "data-status": end.exit_code ? "failed" : "finished" }, `exit ${end.exit_code}`);
}

// The commands that the audit log has, which needs no running sandbox.
export function historyTab({ key }, _, signal) {
  const load = (page_token) => call("ListAudit", { key, action: "command", page_token }).then((page) => [page.records, page.next_page_token]);
  const row = ({ detail, outcome, at }) => [h("code", {}, detail), outcome || "running", when(at)];
  const draw = (records) =>
    records.length ? table(["Command", "Outcome", "Started"], records.map(row)) : empty("No commands yet", "Each one that runs is listed here.");
  return paged(signal, 0, load, draw);
}

export function processesTab(sandbox, [watched], signal, me) {
  // Only a running sandbox is asked for its processes, since asking would wake any other.
  const load = async () => {
    const { state } = (await call("GetSandboxUsage", { sandbox })).sandbox;
    return state === "SANDBOX_STATE_RUNNING" ? (await call("ListProcesses", { sandbox })).processes : null;
  };
  const row = ({ id, summary, started_at, output_bytes, end }) => [
    link(h("code", {}, summary), "sandboxes", sandbox.key, "processes", id),
    ending(end),
    size(output_bytes),
    when(started_at),
    !end && risky("Kill", "The command ends, with all that it started.", () => call("Cancel", { sandbox, process_id: id }).then(list.refresh)),
  ];
  const draw = (processes) => {
    if (!processes && !me.key) return [h("p.muted", {}, "The sandbox is not running. These are its past commands."), historyTab(sandbox, [], signal)];
    if (!processes) return empty("The sandbox is not running", "Its next command, or a look at its files, wakes it.");
    if (!processes.length) return empty("No commands yet", "Those that run, or ran lately, appear here.");
    return table(["Command", "State", "Output", "Started", ""], processes.toReversed().slice(0, SHOWN_PROCESSES).map(row));
  };
  const list = live(h("div.stack"), signal, 2000, load, draw);
  return [watched && output(sandbox, watched, signal), list];
}

function output(sandbox, process_id, signal) {
  const screen = h("pre.screen", { role: "log", "aria-label": "Output", tabindex: 0 });
  const title = h("div.row");
  const decoders = { stdout: new TextDecoder(), stderr: new TextDecoder() };
  let offset = 0;
  const onReply = ({ output: pieces, process }) => {
    const wasAtEnd = screen.scrollHeight - screen.scrollTop - screen.clientHeight < 40;
    for (const piece of pieces) {
      const name = Object.keys(decoders).find((each) => piece[each] != null);
      const bytes = name && bytesOf(piece[name]);
      offset = piece.offset + (bytes?.length ?? piece.gap);
      const text = name ? decoders[name].decode(bytes, { stream: true }).replace(ESCAPES, "") : `[${size(piece.gap)} not kept]\n`;
      screen.append(h(`span.${name ?? "muted"}`, {}, text));
    }
    while (screen.childElementCount > SHOWN_PIECES) screen.firstChild.remove();
    if (wasAtEnd) screen.scrollTop = screen.scrollHeight;
    if (process) fill(title, h("code", {}, process.summary), ending(process.end), process.end?.notices.map(({ message }) => problem(message)));
  };
  const watch = async () => {
    const { processes } = await call("ListProcesses", { sandbox });
    offset = Math.max((processes.find(({ id }) => id === process_id)?.output_bytes ?? 0) - REPLAY_BYTES, 0);
    await stream("Attach", () => ({ sandbox, process_id, offset }), signal, onReply);
  };
  watch().catch((error) => fill(title, problem(error.message)));
  return h("section.card.stack", {}, title, screen);
}
