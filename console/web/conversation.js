// A thread's messages as they are stored, and after them what its events tell of the step under way.

import { call } from "./api.js";
import { button, fill, h, viewer } from "./dom.js";
import { baseName, bytesOf, dataUrl, imageType, pretty } from "./format.js";

const IMAGE_PATH = /[\p{L}\p{N}_./-]{1,200}\.(?:png|jpe?g|gif|webp|svg)\b/giu;
const MOST_CHARTS = 6;
const SUBAGENT_LINES = 6;
const NEAR_BOTTOM_PX = 160;

const textOf = (blocks) => blocks.filter((block) => block.type === "text").map((block) => block.text).join("\n");

function summary({ arguments: json }) {
  const given = JSON.parse(json);
  const main = given.command ?? given.file_path ?? given.description ?? given.pattern ?? given.path;
  return typeof main === "string" ? main : "";
}

function picture(name, src) {
  const open = button(h("img", { src, alt: name }), () => viewer(name, h("img", { src, alt: name })), "chart");
  return h("figure", {}, open, h("figcaption.muted", {}, name));
}

export class Conversation {
  #messages = h("div.stack");
  #streaming = h("div.message.assistant");
  #subagents = h("div.stack");
  #notes = h("div.stack");
  #shown = 0;
  #lastText = "";
  #hasEnded = false;
  #rewinds = 0;
  #calls = new Map();
  #lanes = new Map();
  element = h("div.stack.conversation", { role: "log", "aria-label": "Conversation" }, this.#messages, this.#streaming, this.#subagents, this.#notes);
  thread = null;

  constructor(id) {
    this.id = id;
  }

  // Fetches the messages that are new.
  async load() {
    for (;;) {
      const reply = await call("GetThread", { thread_id: this.id, first_message: this.#shown });
      this.thread = reply.thread;
      const rewinds = reply.thread.points.findLast((point) => !point.prompt)?.number ?? 0;
      const isReplaced = this.#shown > 0 && (rewinds !== this.#rewinds || reply.thread.messages < this.#shown);
      this.#rewinds = rewinds;
      this.#following(() => {
        if (isReplaced) fill(this.#messages);
        else reply.messages.forEach((json) => this.#add(JSON.parse(json)));
        if (reply.thread.status !== "THREAD_STATUS_RUNNING") this.#clearStep();
        else if (this.#hasEnded && this.#streaming.textContent === this.#lastText) fill(this.#streaming);
      });
      this.#shown = isReplaced ? 0 : this.#shown + reply.messages.length;
      if (this.#shown >= reply.thread.messages) return reply;
    }
  }

  hear(type, data) {
    this.#following(() => {
      if (type === "text_delta") {
        if (this.#hasEnded) fill(this.#streaming);
        this.#hasEnded = false;
        this.#streaming.append(data);
      } else if (type === "reply") {
        this.#hasEnded = true;
      } else if (type === "tool_finished") {
        this.#finish(data);
      } else if (type === "subagent") {
        this.#hearSubagent(data);
      } else if (type === "warning" || type === "retry") {
        this.#notes.append(h("p.muted", {}, data.reason ? `Trying again: ${data.reason}` : data));
      }
      if (type === "retry") fill(this.#streaming);
      if (type === "run_started") fill(this.#notes);
      if (type === "run_started" || type === "run_ended") this.#clearStep();
    });
  }

  #clearStep() {
    this.#lanes.clear();
    [this.#streaming, this.#subagents].forEach((part) => fill(part));
  }

  // Keeps the end in view, unless the reader has scrolled up.
  #following(change) {
    const page = document.documentElement;
    const wasAtEnd = this.#shown > 0 && page.scrollHeight - page.scrollTop - page.clientHeight < NEAR_BOTTOM_PX;
    change();
    if (wasAtEnd && this.element.isConnected) page.scrollTop = page.scrollHeight;
  }

  #add({ role, blocks }) {
    const text = textOf(blocks);
    if (role === "user") {
      const isNotice = text.startsWith("<task-notification>");
      this.#messages.append(isNotice ? this.#folded("A background task reports", "", h("pre", {}, text)) : h("div.message.user", {}, text));
    } else if (role === "assistant") {
      this.#lastText = text;
      const thought = blocks.filter((block) => block.type === "reasoning").map((block) => block.text).join("\n");
      if (thought) this.#messages.append(this.#folded("Reasoning", "", h("pre", {}, thought)));
      if (text) this.#messages.append(h("div.message.assistant", {}, text), this.#charts(text));
    }
    for (const block of blocks) {
      if (block.type === "tool_call") this.#start(block);
      if (block.type === "tool_result") this.#finish(block);
    }
  }

  #folded(name, detail, ...content) {
    return h("details.call", {}, h("summary", {}, h("strong", {}, name), h("code", {}, detail)), content);
  }

  #start(toolCall) {
    const result = h("pre");
    const images = h("div.charts");
    const element = this.#folded(toolCall.name, summary(toolCall), h("pre", {}, pretty(toolCall.arguments)), result);
    element.dataset.state = "open";
    this.#calls.set(toolCall.id, { element, result, images, name: summary(toolCall) || toolCall.name });
    this.#messages.append(element, images);
  }

  #finish({ call_id, blocks, is_error }) {
    const started = this.#calls.get(call_id);
    if (!started) return;
    started.element.dataset.state = is_error ? "failed" : "done";
    fill(started.result, textOf(blocks));
    const images = blocks.filter((block) => block.type === "image" && /^image\/[a-z]+$/.test(block.media_type));
    fill(started.images, images.map((image) => picture(started.name, `data:${image.media_type};base64,${image.base64}`)));
  }

  // The images that a reply names, from the thread's own files. No URL of a model's is ever fetched.
  #charts(text) {
    const element = h("div.charts");
    for (const path of [...new Set(text.match(IMAGE_PATH))].filter((found) => !found.startsWith("//")).slice(0, MOST_CHARTS)) {
      call("GetThreadFile", { thread_id: this.id, path })
        .then(({ content }) => dataUrl(bytesOf(content), imageType(path)))
        .then((src) => element.append(picture(baseName(path), src)))
        .catch(() => {});
    }
    return element;
  }

  #hearSubagent({ name, id, event }) {
    if (!this.#lanes.has(id)) {
      this.#lanes.set(id, h("ul"));
      this.#subagents.append(h("section.card.subagent", {}, h("strong", {}, `Subagent ${name}`), this.#lanes.get(id)));
    }
    const lane = this.#lanes.get(id);
    if (event.type === "subagent") this.#hearSubagent(event.data);
    const line = event.type === "tool_started" ? `${event.data.name} ${summary(event.data)}` : event.type === "reply" && textOf(event.data.message.blocks);
    if (line) fill(lane, [...lane.children, h("li", {}, line)].slice(-SUBAGENT_LINES));
  }
}
