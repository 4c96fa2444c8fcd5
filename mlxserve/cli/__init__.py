"""The `mlxserve` command: one file for each subcommand."""
