// Images, text files and PDFs for the next message: chosen, pasted or dropped.

import { modelOf, sees, update } from "./chats.js";
import { changed, chatFault, state } from "./state.js";

const MOST_BYTES = 64 * 2 ** 20;

export function attach(files) {
  const { chat } = state;
  chatFault(chat, null);
  const reading = readAll(chat, files, state.attaching.get(chat.id)).finally(() => {
    if (state.attaching.get(chat.id) === reading) state.attaching.delete(chat.id);
    changed();
  });
  state.attaching.set(chat.id, reading);
}

// Whether all of them could be attached, and all of the `earlier` ones.
async function readAll(chat, files, earlier) {
  let isWhole = (await earlier) ?? true;
  for (const file of files) {
    try {
      const attachment = await read(file, modelOf(chat));
      update(chat, { attachments: [...chat.attachments, attachment] });
    } catch (error) {
      chatFault(chat, error.message);
      isWhole = false;
    }
  }
  return isWhole;
}

async function read(file, model) {
  if (file.size > MOST_BYTES) throw new Error(`${file.name} is over ${MOST_BYTES / 2 ** 20} MiB.`);
  if (!file.type.startsWith("image/") || file.type === "image/svg+xml") return { name: file.name, data: await asDataUrl(file) };
  if (!sees(model)) throw new Error(`${model?.name ?? "This chat"} cannot see images. Choose a model that has vision.`);
  try {
    (await createImageBitmap(file)).close();
  } catch {
    throw new Error(`${file.name} is no image that this browser can read. Use PNG, JPEG or WebP.`);
  }
  return asDataUrl(file);
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}
