// The list of sandboxes, and one sandbox with what it uses.

import { call } from "./api.js";
import { badge, empty, form, go, h, heading, link, live, meter, paged, problem, redraw, risky, table, tabs } from "./dom.js";
import { filesTab } from "./files.js";
import { size, unbroken, when } from "./format.js";
import { labelEditor, labelLinks, parseLabel } from "./labels.js";
import { historyTab, processesTab } from "./processes.js";
import { snapshotsTab } from "./snapshots.js";
import { terminalTab } from "./terminal.js";

const TABS = new Map([["processes", processesTab], ["history", historyTab], ["terminal", terminalTab], ["files", filesTab], ["snapshots", snapshotsTab]]);

const stateBadge = ({ state, storage_lost }) => badge(storage_lost ? "storage lost" : state);

const ISOLATIONS = new Map([["ISOLATION_CONTAINER", "Host's kernel"], ["ISOLATION_GVISOR", "gVisor"], ["ISOLATION_VM", "Virtual machine"]]);
const isolationName = (isolation) => ISOLATIONS.get(isolation) ?? "Not known";

function lossNotice(sandbox) {
  const reset = risky("Reset", "The sandbox starts afresh, with no files.", () => call("Reset", { sandbox }));
  const notice = problem("This sandbox's files are gone, and it runs nothing until you restore a snapshot or reset it.");
  return h("section.card.stack", {}, notice, h("div.actions", {}, link("Restore a snapshot", "sandboxes", sandbox.key, "snapshots"), reset));
}

// The list's route has an empty key, and then the search.
export const sandboxesPage = ({ path: [key, second, ...rest], signal, me }) => (key ? sandboxPage(key, second, rest, signal, me) : listPage(second ?? "", signal));

// A search is one label as name=value, or else some text in a key, a template or a label.
async function findSandboxes(search, page_token) {
  const label = parseLabel(search);
  const text = label ? "" : search.toLowerCase();
  const hasText = ({ key, template, labels }) => [key, template, ...Object.entries(labels).flat()].some((each) => each.toLowerCase().includes(text));
  const request = { labels: label ? Object.fromEntries([label]) : {}, page_size: text ? 1000 : 100, page_token };
  // The service cannot search by text, so pages are read until one has a match.
  for (;;) {
    const page = await call("List", request);
    const found = page.sandboxes.filter(hasText);
    if (found.length || !page.next_page_token) return [found, page.next_page_token];
    request.page_token = page.next_page_token;
  }
}

function listPage(search, signal) {
  const row = ({ key, state, storage_lost, template, labels, isolation, limits, created_at }) => [
    link(key, "sandboxes", key),
    stateBadge({ state, storage_lost }),
    template,
    labelLinks(labels),
    isolationName(isolation),
    [`${limits.cpus} CPU`, size(limits.memory_bytes), `${size(limits.disk_bytes)} disk`].map(unbroken).join(" · "),
    when(created_at),
  ];
  const none = () =>
    search ? empty("No sandbox matches", "Try a wider search.") : empty("No sandboxes yet", "A user gets one with their first thread, or with `berth exec KEY`.");
  const draw = (sandboxes) => (sandboxes.length ? table(["Key", "State", "Template", "Labels", "Isolation", "Limits", "Made"], sandboxes.map(row)) : none());
  const field = h("input", { name: "text", type: "search", value: search, "aria-label": "Search", placeholder: "Text, or label=value" });
  const searchBox = form("form.composer", ({ text }) => go("sandboxes", "", text.trim()), field, h("button.primary", {}, "Search"));
  return [heading("Sandboxes"), searchBox, paged(signal, search ? 10000 : 2000, (token) => findSandboxes(search, token), draw)];
}

function sandboxPage(key, tab = "processes", rest, signal, me) {
  const sandbox = { key };
  const loss = h("div", { hidden: true });
  const labels = h("div");
  let last = null;
  const load = async () => {
    const usage = await call("GetSandboxUsage", { sandbox });
    loss.hidden = !usage.sandbox.storage_lost;
    redraw(loss, usage.sandbox.storage_lost, (isLost) => isLost && lossNotice(sandbox));
    redraw(labels, Object.entries(usage.sandbox.labels).sort(), (all) => labelEditor(sandbox, Object.fromEntries(all), meters.refresh));
    const now = { at: performance.now() / 1000, cpu: parseFloat(usage.totals?.cpu_time ?? "0") };
    const cores = last ? Math.max(now.cpu - last.cpu, 0) / (now.at - last.at) : 0;
    last = now;
    return { ...usage, totals: null, cores: Number(cores.toFixed(2)) };
  };
  const draw = ({ sandbox: { state, storage_lost, template, image, isolation, limits }, cores, memory_bytes, disk_bytes, pids }) => [
    h(
      "div.meter",
      {},
      h("span.muted", {}, [`Template ${template}`, image, isolationName(isolation)].filter(Boolean).join(" · ")),
      stateBadge({ state, storage_lost }),
    ),
    meter("CPU", cores, limits.cpus),
    meter("Memory", memory_bytes, limits.memory_bytes, size),
    meter("Disk", disk_bytes, limits.disk_bytes, size),
    meter("Processes", pids, limits.pids),
  ];
  const meters = live(h("div.card.meters"), signal, 1500, load, draw);
  const stop = risky("Stop", "Its processes end. Its files stay.", () => call("Stop", { sandbox }).then(() => go("sandboxes")));
  const destroy = risky("Destroy", "The sandbox and its files go for good.", () => call("Destroy", { sandbox }).then(() => go("sandboxes")));
  // Only a tenant's token may read the audit log, which is where the history is.
  const names = [...TABS.keys()].filter((name) => name !== "history" || !me.key);
  const content = (TABS.get(tab) ?? processesTab)(sandbox, rest, signal, me);
  const menu = tabs(names.map((name) => [name, ["sandboxes", key, name]]), tab);
  return [heading(key, h("div.actions", {}, stop, destroy)), loss, meters, labels, menu, content];
}
