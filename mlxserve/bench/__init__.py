"""A benchmark of any OpenAI-compatible server, as its clients see it."""
