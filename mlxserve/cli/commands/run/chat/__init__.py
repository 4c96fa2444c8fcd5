"""The interactive chat that `mlxserve run` starts on a terminal when it has no prompt."""
