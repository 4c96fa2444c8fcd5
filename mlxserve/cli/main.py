"""The entry point: parse the command line, read the settings, and run the command."""

import contextlib
import gc
import logging
import os
import sys
from typing import NoReturn

from mlxserve.cli.commands import import_command
from mlxserve.cli.encoding import allow_any_text
from mlxserve.cli.parser import parse
from mlxserve.cli.terminal import note
from mlxserve.protocol.errors import ServeError, describe
from mlxserve.router.process import spawn
from mlxserve.settings.sources import load_config


def main() -> NoReturn:
    """Run a command. Any failure prints one line and exits with a non-zero status."""
    allow_any_text()
    try:
        arguments = parse(sys.argv[1:])
        config = load_config(vars(arguments), os.environ)
        logging.basicConfig(format="%(message)s")
        logging.getLogger("mlxserve").setLevel(config.settings().log_level.upper())
        import_command(arguments.command).main(arguments, config)
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        _fail(str(interrupt) or "interrupted", 130)
    except BrokenPipeError:
        # The reader, such as `head`, has closed the pipe. Python must not flush again at exit.
        os._exit(141)
    except Exception as error:
        if not isinstance(error, ServeError):
            logging.getLogger(__name__).debug("the command failed", exc_info=True)
        _fail(describe(error), 1)
    spawn.end_unused()
    # Or Python would spend its last tenth of a second collecting the modules' own objects.
    gc.freeze()
    sys.exit(0)


def _fail(message: str, status: int) -> NoReturn:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    note(f"mlxserve: {message}")
    spawn.end_unused()
    # Not sys.exit, which would wait for the threads of an interrupted download.
    os._exit(status)
