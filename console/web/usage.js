// Tenants against their quotas, and the warm pools.

import { call } from "./api.js";
import { h, heading, live, meter, paged, problem, table } from "./dom.js";
import { count, size } from "./format.js";

const TENANTS_AT_ONCE = 20;

function tenantCard({ tenant: { name, quota }, sandboxes, memory_bytes, cpus, commands, snapshot_bytes, disk_bytes, totals }) {
  const meters = [
    meter("Sandboxes", sandboxes, quota?.sandboxes),
    meter("Memory", memory_bytes, quota?.memory_bytes, size),
    meter("CPUs", cpus, quota?.cpus),
    meter("Commands now", commands, quota?.commands),
    meter("Snapshots", snapshot_bytes, quota?.snapshot_bytes, size),
    meter("Disk", disk_bytes, null, size),
    meter("Commands so far", totals?.commands ?? 0, null, count),
  ];
  return h("section.card", {}, h("h2", {}, name), h("div.meters", {}, meters));
}

export function usagePage({ signal, me }) {
  const load = async (page_token) => {
    const own = { tenants: [{ name: "" }], next_page_token: "" };
    const page = me.role === "ROLE_ADMIN" ? await call("ListTenants", { page_token, page_size: TENANTS_AT_ONCE }) : own;
    return [await Promise.all(page.tenants.map(({ name }) => call("GetTenantUsage", {}, { tenant: name }))), page.next_page_token];
  };
  const row = (template) => [
    template.name,
    [h("code", {}, template.image), template.problem && problem(template.problem)],
    template.warm ? meter("Ready", template.warm_ready, null, (ready) => `${ready} of ${template.warm}`) : "No pool",
    template.allow.join(", ") || "No host",
  ];
  const draw = ({ templates }) => table(["Template", "Image", "Warm pool", "May reach"], templates.map(row));
  const pools = live(h("div"), signal, 5000, () => call("ListTemplates"), draw);
  return [heading("Usage"), paged(signal, 5000, load, (tenants) => tenants.map(tenantCard)), pools];
}
