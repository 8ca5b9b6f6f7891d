import { call, stream } from "./api.js";
import { byId, element, fault, quiet } from "./dom.js";
import { render } from "./markdown.js";

const [log, input, picker] = ["log", "message", "model"].map(byId);
let models = [];
let messages = [];
let images = [];
let running = null;

export async function refresh() {
  const chosen = picker.value;
  models = (await call("_corral/models")).filter((model) => model.abilities.includes("generate"));
  picker.replaceChildren(...models.map(({ name }) => new Option(name, name, false, name === chosen)));
  log.dataset.hint = models.length
    ? "The model runs on the server's own hardware."
    : "There is no model yet. Add one under Models.";
  showAbilities();
}

function showAbilities() {
  const model = models.find(({ name }) => name === picker.value);
  byId("attach").hidden = !model?.abilities.includes("vision");
}

function options() {
  const given = [...new FormData(byId("settings"))].filter(([, value]) => value !== "");
  const read = { system: String, reasoning: (value) => value === "on" };
  return Object.fromEntries(given.map(([name, value]) => [name, (read[name] ?? Number)(value)]));
}

function attach(files) {
  for (const file of [...files].filter(({ type }) => type.startsWith("image/"))) {
    const reader = new FileReader();
    reader.onload = () => showImages([...images, reader.result]);
    reader.readAsDataURL(file);
  }
}

const picture = (src) => element("img", { src, alt: "Attached image" });

function showImages(sources) {
  images = sources;
  const remover = (src, at) => {
    const onclick = () => showImages(images.filter((_, other) => other !== at));
    return element("button", { type: "button", ariaLabel: "Remove image", onclick }, picture(src));
  };
  byId("attachments").replaceChildren(...images.map(remover));
}

// The log follows a reply only while the reader is at its end.
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function describe({ usage, timings, finish_reason }) {
  const rate = (usage.completion_tokens - 1) / Math.max(timings.generation_seconds, 1e-6);
  const cut = finish_reason === "length" ? "Cut at the token limit · " : "";
  const cached = `${usage.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`;
  return `${cut}${usage.completion_tokens} tokens · ${rate.toFixed(0)} tokens/s · ${cached}`;
}

function replyView() {
  const [thoughts, body] = [element("p"), element("div", {}, quiet("…"))];
  const summary = element("summary", {}, "Reasoning");
  const reasoning = element("details", { hidden: true, open: true }, summary, thoughts);
  const node = element("article", { className: "assistant", ariaBusy: "true" }, reasoning, body);
  const view = { node, text: "", frame: 0 };
  const draw = () => following(() => body.replaceChildren(...render(view.text)));

  view.add = (chunk) => {
    view.text += chunk.text ?? "";
    if (chunk.reasoning) following(() => (thoughts.append(chunk.reasoning), (reasoning.hidden = false)));
    view.frame ||= requestAnimationFrame(() => ((view.frame = 0), draw()));
  };
  view.finish = (note) => {
    cancelAnimationFrame(view.frame);
    draw();
    following(() => node.append(note));
    node.ariaBusy = "false";
  };
  return view;
}

async function ask() {
  const message = { role: "user", content: input.value.trim(), images };
  if (!message.content && !images.length) return;
  const [history, view] = [messages, replyView()];
  const said = [...images.map(picture), element("p", {}, message.content)];
  log.append(element("article", { className: "user" }, ...said), view.node);
  log.scrollTop = log.scrollHeight;
  input.value = "";
  showImages([]);
  running = new AbortController();
  byId("send").textContent = "Stop";
  try {
    const body = { model: picker.value, prompt: [...history, message], options: options() };
    for await (const chunk of stream("_corral/generate", body, running.signal)) {
      view.add(chunk);
      if (chunk.usage) view.finish(quiet(describe(chunk)));
    }
  } catch (error) {
    view.finish(running.signal.aborted ? quiet("Stopped") : fault(error));
    // A message that got no answer goes back into the box, to be sent again.
    if (!view.text && !running.signal.aborted && !input.value) {
      input.value = message.content;
      showImages(message.images);
    }
  }
  if (view.text) history.push(message, { role: "assistant", content: view.text });
  running = null;
  byId("send").textContent = "Send";
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  running ? running.abort() : ask();
};
input.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) ask();
};
input.onpaste = (event) => attach(event.clipboardData.files);
picker.onchange = showAbilities;
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => (attach(target.files), (target.value = ""));
byId("settings").onsubmit = (event) => event.preventDefault();
byId("show-settings").onclick = ({ target }) => {
  byId("settings").hidden = !byId("settings").hidden;
  target.ariaExpanded = String(!byId("settings").hidden);
};
byId("new-chat").onclick = () => {
  running?.abort();
  messages = [];
  log.replaceChildren();
  input.focus();
};
