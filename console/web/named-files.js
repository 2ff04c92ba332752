// The files of a thread that its messages name. No URL of a model's is ever fetched.

import { call } from "./api.js";
import { button, h, saveAs, viewer } from "./dom.js";
import { baseName, bytesOf, dataUrl, imageType } from "./format.js";

const ENDINGS = "png|jpe?g|gif|webp|svg|pdf|csv|tsv|xlsx?|docx|pptx|md|txt|json|html|xml|ya?ml|toml|zip|tar|gz|py|ipynb|sql|sh|ts|rs|parquet|log";
const PATH = new RegExp(`(?<![\\p{L}\\p{N}_./:@-])([\\p{L}\\p{N}_./-]{1,200}\\.(?:${ENDINGS}))(?![\\p{L}\\p{N}_/])`, "giu");
const WHOLE_PATH = new RegExp(`^[^:*?<>|\\n]{1,200}\\.(?:${ENDINGS})$`, "iu");
const MOST_CHARTS = 6;

export const isPath = (text) => WHOLE_PATH.test(text) && !text.startsWith("//");

export function picture(name, src) {
  const open = button(h("img", { src, alt: name }), () => viewer(name, h("img", { src, alt: name })), "chart");
  return h("figure", {}, open, h("figcaption.muted", {}, name));
}

export class NamedFiles {
  #paths = new Set();

  constructor(threadId) {
    this.threadId = threadId;
  }

  async #content(path) {
    return bytesOf((await call("GetThreadFile", { thread_id: this.threadId, path })).content);
  }

  // A button that downloads the file.
  link(label, path) {
    this.#paths.add(path);
    const element = button(label, async () => saveAs(baseName(path), await this.#content(path)), "link");
    element.title = `Download ${path}`;
    return element;
  }

  // Splits a text into its plain parts and links.
  linked(text) {
    return text.split(PATH).map((part, at) => (at % 2 && isPath(part) ? this.link(part, part) : part));
  }

  // The images among the files that have been linked.
  charts() {
    const element = h("div.charts");
    for (const path of [...this.#paths].filter(imageType).slice(0, MOST_CHARTS)) {
      const place = element.appendChild(h("figure"));
      this.#content(path)
        .then((content) => dataUrl(content, imageType(path)))
        .then((src) => place.replaceWith(picture(baseName(path), src)), () => place.remove());
    }
    return element;
  }
}
