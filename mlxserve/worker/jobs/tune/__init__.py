"""The worker's side of `mlxserve tune`. It measures, and `router/tuning/` decides."""
