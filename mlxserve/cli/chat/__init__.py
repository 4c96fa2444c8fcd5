"""`mlxserve run` on a terminal, with no prompt given."""
