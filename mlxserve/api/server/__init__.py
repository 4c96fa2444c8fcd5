"""The HTTP server under every dialect: connections, access, bodies and streams."""
