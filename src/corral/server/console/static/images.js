// Images for the next message: chosen, pasted or dropped.

import { modelOf, sees, update } from "./chats.js";
import { fault, state } from "./state.js";

export async function attach(files) {
  const { chat } = state;
  const model = modelOf(chat);
  if (!sees(model)) return fault("chat", `${model?.name ?? "This chat"} cannot see images. Choose a model that has vision.`);
  fault("chat", null);
  for (const file of files) {
    try {
      (await createImageBitmap(file)).close();
      const source = await asDataUrl(file);
      update(chat, { attachments: [...chat.attachments, source] });
    } catch {
      fault("chat", `${file.name} is no image that this browser can read. Use PNG, JPEG or WebP.`);
    }
  }
}

function asDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = reject;
    reader.readAsDataURL(file);
  });
}
