// What this browser may do to the server, and the state that only a manager may see.

import { requestJson } from "../shared/api.js";

let latest = 0;

export const management = {
  /** The reply of /access, or null until it has come. */
  access: null,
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
  const access = await requestJson("access");
  const [pulls, file] = await Promise.all([
    access.manages_models ? requestJson("models/pulls") : { data: [] },
    access.owner ? requestJson("settings") : null,
  ]);
  return { access, pulls: pulls.data, file };
}
