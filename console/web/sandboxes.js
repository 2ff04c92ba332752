// The list of sandboxes, and one sandbox with what it uses.

import { call } from "./api.js";
import { badge, empty, go, h, heading, link, live, meter, paged, problem, redraw, risky, table } from "./dom.js";
import { filesTab } from "./files.js";
import { size, when } from "./format.js";
import { processesTab } from "./processes.js";
import { snapshotsTab } from "./snapshots.js";

const TABS = new Map([["processes", processesTab], ["files", filesTab], ["snapshots", snapshotsTab]]);

const stateBadge = ({ state, storage_lost }) => badge(storage_lost ? "storage lost" : state);

const ISOLATIONS = new Map([["container", "Host's kernel"], ["gvisor", "gVisor"], ["vm", "Virtual machine"]]);
const isolationName = (isolation) => ISOLATIONS.get(isolation) ?? "Not known";

function lossNotice(sandbox) {
  const reset = risky("Reset", "The sandbox starts afresh, with no files.", () => call("Reset", { sandbox }));
  const notice = problem("This sandbox's files are gone, and it runs nothing until you restore a snapshot or reset it.");
  return h("section.card.stack", {}, notice, h("div.actions", {}, link("Restore a snapshot", "sandboxes", sandbox.key, "snapshots"), reset));
}

export const sandboxesPage = ({ path: [key, tab, ...rest], signal }) => (key ? sandboxPage(key, tab, rest, signal) : listPage(signal));

function listPage(signal) {
  const load = (page_token) => call("List", { page_token }).then((page) => [page.sandboxes, page.next_page_token]);
  const row = ({ key, state, storage_lost, template, isolation, limits, created_at }) => [
    link(key, "sandboxes", key),
    stateBadge({ state, storage_lost }),
    template,
    isolationName(isolation),
    `${limits.cpus} CPU · ${size(limits.memory_bytes)} · ${size(limits.disk_bytes)} disk`,
    when(created_at),
  ];
  const draw = (sandboxes) =>
    sandboxes.length
      ? table(["Key", "State", "Template", "Isolation", "Limits", "Made"], sandboxes.map(row))
      : empty("No sandboxes yet", "A user gets one with their first thread, or with `berth exec KEY`.");
  return [heading("Sandboxes"), paged(signal, 2000, load, draw)];
}

function sandboxPage(key, tab = "processes", rest, signal) {
  const sandbox = { key };
  const loss = h("div", { hidden: true });
  let last = null;
  const load = async () => {
    const usage = await call("GetSandboxUsage", { sandbox });
    loss.hidden = !usage.sandbox.storage_lost;
    redraw(loss, usage.sandbox.storage_lost, (isLost) => isLost && lossNotice(sandbox));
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
  const usage = live(h("div.card.meters"), signal, 1500, load, draw);
  const stop = risky("Stop", "Its processes end. Its files stay.", () => call("Stop", { sandbox }).then(() => go("sandboxes")));
  const destroy = risky("Destroy", "The sandbox and its files go for good.", () => call("Destroy", { sandbox }).then(() => go("sandboxes")));
  const tabs = [...TABS.keys()].map((name) => {
    const element = link(name, "sandboxes", key, name);
    if (name === tab) element.setAttribute("aria-current", "page");
    return element;
  });
  const content = (TABS.get(tab) ?? processesTab)(sandbox, rest, signal);
  return [heading(key, h("div.actions", {}, stop, destroy)), loss, usage, h("div.tabs", {}, tabs), content];
}
