"""From a request to tokens. Runs on a side thread, and needs no weights."""
