"""Chat templates, tool formats and the output parser."""
