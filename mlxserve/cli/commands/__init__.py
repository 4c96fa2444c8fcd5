"""A module for each subcommand. Only the one that runs is imported."""
