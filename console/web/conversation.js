// A thread's messages as they are stored, and after them what its events tell of the step under way.

import { call } from "./api.js";
import { argumentFields } from "./arguments.js";
import { button, fill, h } from "./dom.js";
import { count, when } from "./format.js";
import { markdown, StreamedReply } from "./markdown.js";
import { NamedFiles, picture } from "./named-files.js";

const MESSAGES_AT_ONCE = 100;
const SUBAGENT_LINES = 6;
const NEAR_BOTTOM_PX = 160;
const ATTACHED = /^\[Attached: (\/.+) \(\d+ bytes\)\]$/;
const SUBAGENT_TOOLS = ["task", "start_async_task"];

const textOf = (blocks, type = "text") => blocks.filter((block) => block.type === type).map((block) => block.text).join("\n");

function summary({ arguments: json }) {
  const given = JSON.parse(json);
  const main = given.command ?? given.file_path ?? given.description ?? given.pattern ?? given.path ?? given.query;
  return typeof main === "string" ? main : "";
}

function titleOf({ name, arguments: json }) {
  const subagent = SUBAGENT_TOOLS.includes(name) && JSON.parse(json).subagent_type;
  return typeof subagent === "string" ? `Subagent ${subagent}` : name;
}

function pictures(name, blocks) {
  const images = blocks.filter((block) => block.type === "image" && /^image\/[a-z]+$/.test(block.media_type));
  return images.map((image) => picture(name, `data:${image.media_type};base64,${image.base64}`));
}

// `content` is made only when it is first opened, since most calls never are.
function folded(name, detail, content) {
  const body = h("div.stack");
  const ontoggle = () => body.hasChildNodes() || fill(body, content());
  return h("details.call", { ontoggle }, h("summary", {}, h("strong", {}, name), h("code", { title: detail }, detail)), body);
}

export class Conversation {
  #earlier = h("div.stack");
  #messages = h("div.stack");
  #subagents = h("div.stack");
  #notes = h("div.stack");
  #summary = h("div.stack");
  #streaming;
  // The messages from `#first` until `#next` are shown.
  #first = null;
  #next = 0;
  #wanted = MESSAGES_AT_ONCE;
  #lastText = "";
  #hasEnded = false;
  #isAtEnd = true;
  #rewinds = 0;
  #calls = new Map();
  #lanes = new Map();
  thread = null;

  constructor(id, signal, reload) {
    this.id = id;
    this.reload = reload;
    this.#streaming = new StreamedReply(new NamedFiles(id));
    const parts = [this.#earlier, this.#messages, this.#streaming.element, this.#subagents, this.#notes];
    this.element = h("div.stack.conversation", { role: "log", "aria-label": "Conversation" }, parts);
    this.#keepEndInView(signal);
  }

  // The page grows as text and pictures arrive. It follows them, unless the reader has scrolled up.
  #keepEndInView(signal) {
    const page = document.documentElement;
    let lastTop = 0;
    const onScroll = () => {
      const isNearEnd = page.scrollHeight - page.scrollTop - page.clientHeight < NEAR_BOTTOM_PX;
      if (isNearEnd || page.scrollTop < lastTop) this.#isAtEnd = isNearEnd;
      lastTop = page.scrollTop;
    };
    addEventListener("scroll", onScroll, { signal });
    // Someone who opens a call wants to read it where it is.
    this.element.addEventListener("click", () => {
      this.#isAtEnd = false;
    });
    const observer = new ResizeObserver(() => this.#isAtEnd && this.element.isConnected && scrollTo(0, page.scrollHeight));
    observer.observe(document.body);
    signal.addEventListener("abort", () => observer.disconnect());
  }

  followEnd() {
    this.#isAtEnd = true;
  }

  // Fetches the messages that are new. At first, those are only the last ones.
  async load() {
    for (;;) {
      const reply = await call("GetThread", { thread_id: this.id, first_message: this.#first === null ? 2 ** 32 : this.#next });
      this.thread = reply.thread;
      const total = reply.thread.messages;
      const rewinds = reply.thread.points.findLast((point) => !point.prompt)?.number ?? 0;
      if (this.#first === null || rewinds !== this.#rewinds || total < this.#next) {
        this.#rewinds = rewinds;
        this.#startAt(Math.max(total - this.#wanted, 0));
        continue;
      }
      const first = this.#first;
      const drawn = await Promise.all(reply.messages.map((json) => this.#draw(JSON.parse(json))));
      if (this.#first !== first) continue;
      for (const element of drawn) {
        element.dataset.index = this.#next++;
        this.#messages.append(element);
      }
      this.#markSummary(reply);
      if (reply.thread.status !== "THREAD_STATUS_RUNNING") this.#clearStep();
      else if (this.#hasEnded && this.#streaming.text === this.#lastText) this.#streaming.clear();
      if (this.#next >= total) return reply;
    }
  }

  #startAt(first) {
    this.#first = this.#next = first;
    const showMore = () => {
      this.#wanted = this.#next - this.#first + MESSAGES_AT_ONCE;
      this.#first = null;
      this.reload();
    };
    fill(this.#messages);
    fill(this.#earlier, first > 0 && button(`Show earlier messages (${count(first)})`, showMore));
  }

  #markSummary({ summarized_messages: cutoff, summary: text }) {
    if (this.#summary.isConnected && this.#summary.dataset.cutoff === String(cutoff)) return;
    this.#summary.dataset.cutoff = cutoff;
    const detail = `The model sees the ${count(cutoff)} messages before this point only as a summary.`;
    fill(this.#summary, cutoff > 0 && folded("Summary", detail, () => h("pre", {}, text)));
    this.#messages.insertBefore(this.#summary, this.#messages.querySelector(`[data-index="${Math.max(cutoff, this.#first)}"]`));
  }

  hear(type, data) {
    if (type === "text_delta") {
      if (this.#hasEnded) this.#streaming.clear();
      this.#hasEnded = false;
      this.#streaming.add(data);
    } else if (type === "reply") {
      this.#hasEnded = true;
    } else if (type === "tool_finished") {
      this.#finish(data);
    } else if (type === "subagent") {
      this.#hearSubagent(data);
    } else if (type === "warning" || type === "retry") {
      this.#notes.append(h("p.muted", {}, data.reason ? `Trying again: ${data.reason}` : data));
    }
    if (type === "retry") this.#streaming.clear();
    if (type === "run_started") fill(this.#notes);
    if (type === "run_started" || type === "run_ended") this.#clearStep();
  }

  #clearStep() {
    this.#lanes.clear();
    this.#streaming.clear();
    fill(this.#subagents);
  }

  // Calls and results are paired before the first wait, so that they are paired in order.
  async #draw({ role, blocks, created_at }) {
    const element = h("div.stack");
    const text = textOf(blocks);
    const files = new NamedFiles(this.id);
    const calls = blocks.filter((block) => block.type === "tool_call").map((block) => this.#start(block));
    for (const block of blocks.filter((each) => each.type === "tool_result")) this.#finish(block);
    if (role === "user") return fill(element, this.#prompt(blocks, files, when(created_at)));
    if (role !== "assistant") return element;
    this.#lastText = text;
    const thought = textOf(blocks, "reasoning");
    const reply = text && h("div.message.assistant", { title: when(created_at) }, await markdown(text, files));
    return fill(element, thought && folded("Reasoning", "", () => h("pre", {}, thought)), reply, files.charts(), calls);
  }

  #prompt(blocks, files, title) {
    const text = textOf(blocks);
    if (text.startsWith("<task-notification>")) return folded("A background task reports", "", () => h("pre", {}, text));
    const part = (block) => {
      const path = block.text.match(ATTACHED)?.[1];
      return h("p.verbatim", {}, path ? ["Attached: ", files.link(path.split("/").pop(), path)] : block.text);
    };
    const texts = blocks.filter((block) => block.type === "text").map(part);
    return h("div.message.user", { title }, texts, h("div.charts", {}, pictures("Attached image", blocks)));
  }

  #start(toolCall) {
    const result = h("pre");
    const images = h("div.charts");
    const element = folded(titleOf(toolCall), summary(toolCall), () => [argumentFields(toolCall.name, toolCall.arguments), result]);
    element.dataset.state = "open";
    this.#calls.set(toolCall.id, { element, result, images, name: summary(toolCall) || toolCall.name });
    return [element, images];
  }

  #finish({ call_id, blocks, is_error }) {
    const started = this.#calls.get(call_id);
    if (!started) return;
    started.element.dataset.state = is_error ? "failed" : "done";
    fill(started.result, textOf(blocks));
    fill(started.images, pictures(started.name, blocks));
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
