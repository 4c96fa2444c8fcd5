"""An inference server for Apple Silicon.

The command, its settings and its HTTP routes are the public interface. Every module is private.
"""

__version__ = "0.2.0"
