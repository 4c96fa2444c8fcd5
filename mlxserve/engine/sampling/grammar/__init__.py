"""Structured output: constrains a reply to a schema, a regex or a tool call, with llguidance."""
