"""The engine: continuous batching on one model. Start with engine.py, scheduler.py, runner.py."""
