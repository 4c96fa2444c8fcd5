"""Parses generated text into reasoning, answer and tool calls, as it streams."""
