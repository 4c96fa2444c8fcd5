"""The clients' APIs. Each translates its bodies to a Request, and Events to its replies."""
