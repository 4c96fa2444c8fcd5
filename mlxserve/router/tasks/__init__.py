"""The front's side of each task: validating a request, and running it on a worker."""
