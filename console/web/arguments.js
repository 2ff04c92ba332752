// A tool call's arguments: an edit as a diff, and the rest as fields. Nothing is left out, since people approve these.

import { post } from "./api.js";
import { fill, h } from "./dom.js";
import { isPath } from "./named-files.js";

const SIGNS = { "-": "del", "+": "ins", " ": "span" };
// These are invisible, or change the order in which a text is shown.
const HIDDEN = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}]/gu;

const visible = (text) => text.replace(HIDDEN, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);

// JavaScript would round a long number, such as an order's id.
const keepDigits = (_, value, context) => (typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value);

export const parseArguments = (json) => JSON.parse(json, keepDigits);

function diff(before, after) {
  const element = h("pre.diff", { "aria-label": "Change" });
  const draw = (lines) => fill(element, lines.map(([sign, text]) => h(SIGNS[sign], {}, `${sign} ${visible(text.replace(/\n$/, ""))}`)));
  // This stays if the server cannot compare the two.
  draw([["-", before], ["+", after]]);
  post("diff", [before, after]).then(draw, () => {});
  return element;
}

function shown(value, files) {
  const text = typeof value === "string" ? visible(value) : visible(JSON.stringify(value, null, 2));
  if (text.includes("\n")) return h("pre", {}, text);
  return h("code", {}, files && isPath(text) && !text.includes(" ") ? files.link(text, text) : text || '""');
}

export function argumentFields(tool, json, files) {
  const given = parseArguments(json);
  const isEdit = tool === "edit_file" && typeof given.old_string === "string" && typeof given.new_string === "string";
  const fields = Object.entries(given).filter(([name]) => !(isEdit && ["old_string", "new_string"].includes(name)));
  const rows = fields.map(([name, value]) => [h("dt", {}, visible(name)), h("dd", {}, shown(value, files))]);
  return h("div.stack.arguments", {}, rows.length > 0 && h("dl", {}, rows), isEdit && diff(given.old_string, given.new_string));
}
