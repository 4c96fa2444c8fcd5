"""The front's side of a worker process: starting it, talking to it and watching it."""
