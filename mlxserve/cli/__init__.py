"""The `mlxserve` command: each subcommand is in `commands/`, and what they share is here."""
