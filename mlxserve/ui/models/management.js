// The state of the server that only a manager may see.

import { requestJson } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";

let latest = 0;

export const management = {
  pulls: [],
  /** The state of the settings file, for the owner. */
  file: null,

  /** Asks the server again. If that fails, so does the list of models, and that is reported. */
  async refresh() {
    const number = ++latest;
    const news = await read().catch(() => ({}));
    if (number === latest) Object.assign(management, news);
  },
};

async function read() {
  const [pulls, file] = await Promise.all([
    catalog.access.manages_models ? requestJson("models/pulls") : { data: [] },
    catalog.access.owner ? requestJson("settings") : null,
  ]);
  return { pulls: pulls.data, file };
}
