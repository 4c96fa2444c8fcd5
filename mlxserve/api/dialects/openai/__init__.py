"""OpenAI's chat and text completions, and its transcriptions."""
