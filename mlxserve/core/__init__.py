"""Plain data that both processes share. Light imports only."""
