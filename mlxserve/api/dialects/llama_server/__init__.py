"""llama-server's own routes for completion and fill-in-the-middle."""
