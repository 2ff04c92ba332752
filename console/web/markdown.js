// Draws Markdown from the tree that the console's server parses it into. Raw HTML arrives as text.

import { post } from "./api.js";
import { button, fill, h } from "./dom.js";
import { isPath } from "./named-files.js";

const PLAIN_TAGS = new Set(["p", "h2", "h3", "h4", "ul", "li", "blockquote", "em", "strong", "del", "br", "hr", "tr"]);
const WEB_ADDRESS = /^(https?:\/\/|mailto:)/i;
const LONGEST_TEXT = 256 << 10;

const textOf = (nodes) => nodes.map((node) => (typeof node === "string" ? node : textOf(node[2]))).join("");

function decoded(address) {
  // Some models put `sandbox:` before a path.
  const path = address.replace(/^sandbox:/, "");
  try {
    return decodeURIComponent(path);
  } catch {
    return path;
  }
}

function reference(address, label, files) {
  if (WEB_ADDRESS.test(address)) return h("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, label);
  const path = decoded(address);
  const isFile = /^[^:#]+$/.test(path) && !path.startsWith("//");
  return isFile ? files.link(label, path) : `${label} (${address})`;
}

function codeBlock(language, code) {
  const copy = navigator.clipboard && button("Copy", () => navigator.clipboard.writeText(code));
  return h("div.code-block", {}, h("div.row.small", {}, h("span.muted", {}, language), h("div.actions", {}, copy)), h("pre", {}, code));
}

function draw(node, files) {
  if (typeof node === "string") return files.linked(node);
  const [tag, detail, nodes] = node;
  const children = () => nodes.map((child) => draw(child, files));
  switch (tag) {
    // An image is only ever a link here. Those among the thread's files are shown below the message.
    case "link":
    case "image":
      return reference(detail, textOf(nodes) || detail, files);
    case "pre":
      return codeBlock(detail, textOf(nodes));
    case "code": {
      const code = textOf(nodes);
      const isFile = isPath(code) && (code.startsWith("/") || !code.includes(" "));
      return h("code", {}, isFile ? files.link(code, code) : code);
    }
    case "ol":
      return h("ol", { start: detail }, children());
    case "table":
      return h("div.scrolls", { tabindex: 0 }, h("table", {}, children()));
    case "thead":
      return h("tr", {}, children());
    case "th":
    case "td":
      return h(tag, { "data-align": detail }, children());
    default:
      return h(PLAIN_TAGS.has(tag) ? tag : "span", {}, children());
  }
}

// Gives the elements of `text`. One that is too long, or cannot be parsed now, is shown as it is.
export async function markdown(text, files) {
  const tree = text.length <= LONGEST_TEXT && (await post("markdown", text).catch(() => null));
  return tree ? tree.map((node) => draw(node, files)) : h("p.verbatim", {}, text);
}

// A reply that is still arriving. One request is under way at a time, so a fast model causes no flood of them.
export class StreamedReply {
  element = h("div.message.assistant");
  text = "";
  #isDrawing = false;

  constructor(files) {
    this.files = files;
  }

  clear() {
    this.text = "";
    fill(this.element);
  }

  async add(more) {
    this.text += more;
    if (this.#isDrawing) return;
    this.#isDrawing = true;
    for (let drawn = null; this.text && drawn !== this.text; ) {
      drawn = this.text;
      const elements = await markdown(drawn, this.files);
      if (this.text.startsWith(drawn)) fill(this.element, elements);
      await new Promise(requestAnimationFrame);
    }
    this.#isDrawing = false;
  }
}
