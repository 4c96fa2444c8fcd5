"""Chat templates, tool-call formats, and the parser for reasoning and tool calls."""
