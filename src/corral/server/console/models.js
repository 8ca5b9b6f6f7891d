import { call, stream } from "./api.js";
import { bar, byId, bytes, element, fault, notify, quiet } from "./dom.js";

const panel = byId("fit");
let pulling = null;

export async function refresh() {
  const [models, status] = await Promise.all([call("_corral/models"), call("_corral/status")]);
  const loaded = new Set(status.loaded.map(({ model }) => model));
  const rows = models.map((model) => row(model, loaded.has(model.name)));
  const focused = document.activeElement.closest("#stored li")?.dataset.name;
  byId("stored").replaceChildren(...(rows.length ? rows : [element("li", {}, quiet("Nothing yet."))]));
  rows.find((item) => item.dataset.name === focused)?.querySelector("button").focus();
}

function row({ name, parameters, quantisation, size_bytes, abilities }, isLoaded) {
  const size = parameters < 1e9 ? `${Math.round(parameters / 1e6)}M` : `${(parameters / 1e9).toFixed(1)}B`;
  const facts = [size, quantisation, bytes(size_bytes), abilities.join(", "), isLoaded && "loaded"];
  const about = [element("strong", {}, name), quiet(facts.filter(Boolean).join(" · "))];
  const load = () => call("api/generate", { model: name, keep_alive: isLoaded ? 0 : null });
  const remove = () => confirm(`Remove ${name}?`) && call("api/delete", { model: name }, { method: "DELETE" });
  const item = element(
    "li",
    { className: "card row" },
    element("div", { className: "wide" }, ...about),
    action(isLoaded ? "Unload" : "Load", name, load),
    action("Remove", name, remove),
  );
  item.dataset.name = name;
  return item;
}

function action(label, name, work) {
  const button = element("button", { ariaLabel: `${label} ${name}` }, label);
  button.onclick = async () => {
    // A button that is really disabled would lose the keyboard's focus.
    if (button.ariaDisabled) return;
    button.ariaDisabled = "true";
    try {
      await work();
      notify(null);
    } catch (error) {
      notify(error);
    }
    await refresh().catch(notify);
  };
  return button;
}

function showFit(fit) {
  const plan = `${fit.model} fits: ${fit.slots} slots, with a context of ${fit.context.toLocaleString()} tokens.`;
  const card = element("div", { className: "card" });
  card.append(element("p", { className: fit.fits ? "" : "fault" }, fit.reason ?? plan));
  for (const device of fit.devices) {
    const parts = [device.weights_bytes, device.kv_bytes, device.compute_bytes];
    const [weights, kv, compute] = parts.map(bytes);
    const total = parts.reduce((sum, part) => sum + part);
    const amount = `${device.name}: ${bytes(total)} of ${bytes(device.free_bytes)} free`;
    card.append(
      bar(parts, Math.max(total, device.free_bytes)),
      quiet(`${amount} · weights ${weights} · KV ${kv} · compute ${compute}`),
    );
  }
  const puller = (label, name, className = "") =>
    element("button", { className, onclick: () => pull(name) }, label);
  const others = Object.entries(fit.quantisations).filter(([, other]) => other.fits);
  const base = fit.model.replace(/:[^/]*$/, "");
  const buttons = others.map(([tag, other]) =>
    puller(`${tag}, needs ${bytes(other.ram_bytes + other.vram_bytes)}`, `${base}:${tag}`),
  );
  const first = fit.fits && puller("Pull", fit.model, "primary");
  card.append(element("div", { className: "row" }, first, ...(others.length > 1 ? buttons : [])));
  panel.replaceChildren(card);
}

async function pull(name) {
  const { signal } = (pulling = new AbortController());
  const [label, progress] = [quiet(""), element("progress", { ariaLabel: `Pulling ${name}` })];
  const cancel = element("button", { onclick: () => pulling?.abort() }, "Cancel");
  const parts = [label, progress, element("div", { className: "row" }, cancel)];
  panel.replaceChildren(element("div", { className: "card", ariaLive: "off" }, ...parts));
  cancel.focus();
  try {
    for await (const { status, total, completed } of stream("api/pull", { model: name }, signal)) {
      label.textContent = total ? `${status}: ${bytes(completed)} of ${bytes(total)}` : status;
      total ? (progress.value = completed / total) : progress.removeAttribute("value");
    }
    panel.replaceChildren(element("p", {}, `${name} is ready.`));
  } catch (error) {
    panel.replaceChildren(signal.aborted ? quiet("Cancelled. A new pull resumes it.") : fault(error));
  }
  pulling = null;
  await refresh().catch(notify);
}

byId("finder").onsubmit = async (event) => {
  event.preventDefault();
  if (pulling) return;
  panel.replaceChildren(quiet("Reading the model's header…"));
  try {
    showFit(await call("_corral/fit", { model: byId("reference").value.trim() }));
  } catch (error) {
    panel.replaceChildren(fault(error));
  }
};
