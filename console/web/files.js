// A sandbox's files.

import { call, download, newId, upload } from "./api.js";
import { button, empty, h, link, live, problem, risky, saveAs, table, toast, viewer } from "./dom.js";
import { baseName, dataUrl, imageType, size, when } from "./format.js";

const SHOWN_LINES = 2000;
const PREVIEW_BYTES = 20 << 20;
const DIRECTORY = "ENTRY_KIND_DIRECTORY";

async function preview(sandbox, { path, size_bytes }) {
  const name = baseName(path);
  const type = imageType(path);
  if (type && size_bytes <= PREVIEW_BYTES) {
    return viewer(name, h("img", { src: await dataUrl(await download(sandbox.key, path), type), alt: name }));
  }
  const { page } = await call("Read", { sandbox, path, limit: SHOWN_LINES });
  const isCut = page && (page.truncated || page.next_offset != null);
  viewer(name, page ? [h("pre", { tabindex: 0 }, page.text), isCut && h("p.muted", {}, "Download it for the rest.")] : empty("This is not text", "Download it instead."));
}

const save = async (sandbox, path) => saveAs(baseName(path), await download(sandbox.key, path));

export function filesTab(sandbox, [folder], signal) {
  if (!folder) {
    const showWorkdir = (usage) => filesTab(sandbox, [usage.sandbox.workdir], signal);
    return live(h("div.stack"), signal, 0, () => call("GetSandboxUsage", { sandbox }), showWorkdir);
  }
  const open = (text, path) => link(text, "sandboxes", sandbox.key, "files", path);
  const row = (entry) => {
    const name = baseName(entry.path);
    const isFolder = entry.kind === DIRECTORY;
    const remove = () => call("Delete", { sandbox, path: entry.path, request_id: newId() }).then(list.refresh);
    const actions = [!isFolder && button("Download", () => save(sandbox, entry.path)), risky("Delete", `${name} goes for good.`, remove)];
    const title = isFolder ? open(`${name}/`, entry.path) : button(name, () => preview(sandbox, entry), "link");
    return [title, !isFolder && size(entry.size_bytes), when(entry.modified_at), h("div.actions.small", {}, actions)];
  };
  const draw = ({ entries, truncated }) => {
    const sorted = entries.toSorted((a, b) => (b.kind === DIRECTORY) - (a.kind === DIRECTORY));
    if (!entries.length) return empty("This folder is empty", "Upload a file, or let the agent make one.");
    return [table(["Name", "Size", "Changed", ""], sorted.map(row)), truncated && problem("The folder has more entries than can be listed.")];
  };
  const list = live(h("div.stack"), signal, 0, () => call("Ls", { sandbox, path: folder }), draw);
  const onchange = async () => {
    for (const file of [...picker.files]) await upload(sandbox.key, `${folder}/${file.name}`, file).catch((error) => toast(error.message));
    picker.value = "";
    list.refresh();
  };
  const picker = h("input", { type: "file", multiple: true, hidden: true, onchange });
  const steps = folder.split("/").filter(Boolean);
  const trail = [open("/", "/"), steps.map((step, at) => open(`${step}/`, `/${steps.slice(0, at + 1).join("/")}`))];
  const actions = h("div.actions", {}, picker, button("Refresh", list.refresh), button("Upload", () => picker.click(), "primary"));
  return [h("div.row", {}, h("code", {}, trail), actions), list];
}
