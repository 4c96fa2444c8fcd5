"""A folder for each kind of model. Each implements the `Task` of worker/task.py."""
