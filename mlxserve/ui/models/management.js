// The state of the server of which a manager sees more than others do.

import { requestJson } from "../shared/api.js";
import { catalog } from "../shared/catalog.js";

let latest = 0;

export const management = {
  pulls: [],
  /** The reply of /requests. */
  requests: { data: [], may_cancel: false },
  /** The state of the settings file, for the owner. */
  file: null,
  /** The tuning that is running or the last one, for the owner. */
  tuning: null,

  /** Asks the server again. If that fails, so does the list of models, and that is reported. */
  async refresh() {
    const number = ++latest;
    const news = await read().catch(() => ({}));
    if (number === latest) Object.assign(management, news);
  },
};

async function read() {
  const [requests, pulls, file, { tuning }] = await Promise.all([
    requestJson("requests"),
    catalog.access.manages_models ? requestJson("models/pulls") : { data: [] },
    catalog.access.owner ? requestJson("settings") : null,
    catalog.access.owner ? requestJson("models/tuning") : { tuning: null },
  ]);
  return { requests, pulls: pulls.data, file, tuning };
}
