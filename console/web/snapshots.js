// A sandbox's snapshots.

import { call, newId } from "./api.js";
import { empty, form, h, paged, risky, table } from "./dom.js";
import { size, when } from "./format.js";

export function snapshotsTab(sandbox, _, signal) {
  const load = (page_token) => call("ListSnapshots", { key: sandbox.key, page_token }).then((page) => [page.snapshots, page.next_page_token]);
  const row = ({ id: snapshot_id, name, size_bytes, created_at }) => {
    const restore = risky("Restore", "The sandbox's processes end, and these files replace its own.", () => call("Restore", { sandbox, snapshot_id, request_id: newId() }));
    const remove = risky("Delete", "The snapshot goes for good.", () => call("DeleteSnapshot", { snapshot_id }).then(list.refresh));
    return [name || snapshot_id, size(size_bytes), when(created_at), h("div.actions.small", {}, restore, remove)];
  };
  const draw = (snapshots) =>
    snapshots.length ? table(["Name", "Size", "Made", ""], snapshots.map(row)) : empty("No snapshots yet", "One saves the files as they are now.");
  const list = paged(signal, 0, load, draw);
  const take = async ({ name }, element) => {
    await call("CreateSnapshot", { sandbox, name, request_id: newId() });
    element.reset();
    await list.refresh();
  };
  const name = h("input", { name: "name", "aria-label": "Name", placeholder: "Name, if any" });
  return [form("form.composer", take, name, h("button.primary", {}, "Take a snapshot")), list];
}
