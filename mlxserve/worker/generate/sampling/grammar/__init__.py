"""Holds a reply to a schema, a pattern or a tool call, through llguidance."""
