// The box in which a person writes a prompt, and attaches files to it.

import { button, fill, form, h } from "./dom.js";
import { base64Of, size } from "./format.js";

const ATTACHMENT_BYTES = 32 << 20;

// `send` gets the values of the named fields, with `prompt` and `attachments`.
export function composer(label, send, ...moreFields) {
  let files = [];
  const chips = h("div.row.small.chips");
  const setFiles = (list) => {
    files = list;
    field.required = files.length === 0;
    const chip = (file) => {
      const remove = button(`${file.name} (${size(file.size)}) ✕`, () => setFiles(files.filter((each) => each !== file)), "chip");
      remove.setAttribute("aria-label", `Remove ${file.name}`);
      return remove;
    };
    fill(chips, files.map(chip));
  };
  const take = (event, added) => {
    if (!added.length) return;
    event.preventDefault();
    setFiles([...files, ...added]);
  };
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!submit.disabled) event.target.form.requestSubmit();
  };
  // A spreadsheet copies cells both as text and as a picture, and the text is what is meant.
  const onpaste = (event) => event.clipboardData.types.includes("text/plain") || take(event, event.clipboardData.files);
  const ondrop = (event) => take(event, event.dataTransfer.files);
  const onchange = (event) => {
    take(event, picker.files);
    picker.value = "";
  };
  const field = h("textarea", { name: "prompt", rows: 2, required: true, "aria-label": label, placeholder: label, onkeydown, onpaste, ondrop });
  const picker = h("input", { type: "file", multiple: true, hidden: true, onchange });
  const submit = h("button.primary", {}, "Send");
  const sendAll = async (values) => {
    if (files.reduce((sum, file) => sum + file.size, 0) > ATTACHMENT_BYTES) {
      throw new Error(`a prompt's attachments have at most ${size(ATTACHMENT_BYTES)}; upload larger files to the sandbox`);
    }
    const attachments = await Promise.all(files.map(async (file) => ({ name: file.name, content: await base64Of(file) })));
    await send({ ...values, attachments });
    field.value = "";
    setFiles([]);
  };
  return form("form.composer", sendAll, moreFields, field, picker, button("Attach", () => picker.click()), submit, chips);
}
