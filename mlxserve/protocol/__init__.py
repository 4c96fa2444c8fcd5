"""What crosses between processes: requests, events, errors and the wire. No heavy imports."""
