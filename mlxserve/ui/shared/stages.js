// The stages of a request, as people read them.

import { count, plural } from "./format.js";

export const STAGES = { waiting: "Waiting for the model", loading: "Loading the model", media: "Reading the attachments", prefill: "Reading the prompt", decoding: "Answering", live: "Live session" };

export const tokensRead = (processed, total) => `${count(processed)} of ${plural(total, "token")}`;
