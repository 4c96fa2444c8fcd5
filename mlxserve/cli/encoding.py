"""Keeps a locale that is not UTF-8 from failing a command over a name, a prompt or an answer."""

import codecs
import io
import os
import sys

_UTF8_MODE = {"PYTHONUTF8": "1", "PYTHONIOENCODING": "utf-8:surrogateescape"}


def allow_any_text() -> None:
    """Under an ASCII locale, start again in UTF-8 mode. Under another, escape what it cannot print.

    Only a new interpreter reads the arguments, the files and the streams as UTF-8 alike, and the
    workers inherit its variables.
    """
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    encoding = codecs.lookup(sys.stdout.encoding).name
    has_restarted = _UTF8_MODE.items() <= os.environ.items()
    if encoding == "ascii" and not has_restarted:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | _UTF8_MODE)
    if encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
