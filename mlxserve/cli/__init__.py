"""The `mlxserve` command: a file for each subcommand, which parses and prints, and helpers."""
