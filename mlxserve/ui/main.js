// Starts the three views, and shows the one that the address names.

import { startChat } from "./chat/view.js";
import { startModels } from "./models/view.js";
import { catalog } from "./shared/catalog.js";
import { byId } from "./shared/dom.js";
import { fillIcons } from "./shared/icons.js";
import { takeOwnerToken } from "./shared/key.js";
import { startTheme } from "./shared/theme.js";
import { explain } from "./shared/words.js";
import { startTranscribe } from "./transcribe/view.js";

takeOwnerToken();
startTheme();
fillIcons();

// Each is called when its view is shown, with the rest of the address.
const views = { transcribe: await startTranscribe(), models: startModels(), chat: await startChat() };

function route() {
  const [asked, rest] = location.hash.slice(1).split("/");
  const current = Object.hasOwn(views, asked) ? asked : "chat";
  for (const name of Object.keys(views)) {
    byId(name).hidden = name !== current;
    byId(`to-${name}`).ariaCurrent = name === current ? "page" : null;
  }
  document.title = `${byId(`to-${current}`).textContent} · mlxserve`;
  views[current](rest);
}

addEventListener("hashchange", () => {
  if (takeOwnerToken()) catalog.refresh();
  route();
});
route();

catalog.watch(() => explain(byId("offline"), catalog.problem));
catalog.refresh();
