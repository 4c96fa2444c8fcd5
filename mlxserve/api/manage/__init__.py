"""The routes that change what is on disk: models, and the settings file."""
