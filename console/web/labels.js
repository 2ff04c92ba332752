// A sandbox's labels.

import { call } from "./api.js";
import { button, form, h, route } from "./dom.js";

// Each is a link to the sandboxes that have it.
export function labelLinks(labels) {
  const links = Object.entries(labels).map(([name, value]) => h("a.chip", { href: route("sandboxes", "", `${name}=${value}`) }, `${name}=${value}`));
  return h("div.row.chips", {}, links);
}

// Splits "name=value" at its first equals sign.
export const parseLabel = (text) => text.match(/^([^=]+)=(.*)$/s)?.slice(1);

export function labelEditor(sandbox, labels, onChanged) {
  const change = (fields) => call("SetLabels", { sandbox, ...fields }).then(onChanged);
  const chip = ([name, value]) => {
    const remove = button(`${name}=${value} ✕`, () => change({ remove: [name] }), "chip");
    remove.setAttribute("aria-label", `Remove the label ${name}`);
    return remove;
  };
  const add = ({ label }) => change({ labels: Object.fromEntries([parseLabel(label)]) });
  const field = h("input", { name: "label", required: true, pattern: "[^=]+=.*", title: "name=value", "aria-label": "Label", placeholder: "name=value" });
  return form("form.row.small", add, Object.entries(labels).map(chip), field, h("button", {}, "Add label"));
}
