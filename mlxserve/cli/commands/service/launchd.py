"""Manages the user's launchd agent. This is all the macOS-specific code of `service`."""

import os
import plistlib
import re
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

from mlxserve.protocol.errors import ServeError, describe
from mlxserve.system.files import PRIVATE, atomic_write

LABEL = "local.mlxserve"
_GUARDED_AT_HOME = (
    "Desktop",
    "Documents",
    "Downloads",
    "Library/Mobile Documents",
    "Library/CloudStorage",
)
_SECONDS_TO_EXIT = 20


def is_guarded(path: Path) -> bool:
    """Whether macOS's privacy controls protect this file or folder.

    Access is granted to each program separately, so the terminal's does not extend to a service.
    """
    # A Mac's file system ignores case, so a path may have been typed in any.
    real, home = (Path(str(each.resolve()).casefold()) for each in (path, Path.home()))
    if real.is_relative_to(home):
        return any(real.is_relative_to(home / name.casefold()) for name in _GUARDED_AT_HOME)
    return real.is_relative_to("/volumes")


class LaunchAgent:
    """Our launchd job: its plist, its log, and the launchctl calls that control it."""

    def __init__(self) -> None:
        if shutil.which("launchctl") is None:
            raise ServeError(
                "`service` needs macOS: elsewhere, have your init system run `mlxserve serve`"
            )
        self.plist = Path.home() / "Library" / "LaunchAgents" / f"{LABEL}.plist"
        self.log = Path.home() / "Library" / "Logs" / "mlxserve" / "server.log"
        self._domain = f"gui/{os.getuid()}"
        self._target = f"{self._domain}/{LABEL}"

    def write(self, command: list[str], variables: dict[str, str], drain_seconds: float) -> None:
        """Write the job's plist atomically, readable only by the user."""
        job = {
            "Label": LABEL,
            "ProgramArguments": command,
            "EnvironmentVariables": variables,
            "WorkingDirectory": str(Path.home()),
            "RunAtLoad": True,
            "KeepAlive": True,
            # launchd throttles any other process type, and a model then runs several times slower.
            "ProcessType": "Interactive",
            "ExitTimeOut": int(drain_seconds) + _SECONDS_TO_EXIT,
            "StandardOutPath": str(self.log),
            "StandardErrorPath": str(self.log),
        }
        try:
            content = plistlib.dumps(job)
        except ValueError:
            raise ServeError("a setting holds a control character, which a plist cannot") from None
        for file in (self.log, self.plist):
            file.parent.mkdir(parents=True, exist_ok=True)
        self.log.touch(0o600)
        # It may hold the API key.
        with atomic_write(self.plist, mode=PRIVATE) as stream:
            stream.write(content)

    def read(self) -> tuple[list[str], dict[str, str]]:
        """The command and the environment variables in the plist."""
        try:
            job: dict[str, Any] = plistlib.loads(self.plist.read_bytes())
            return list(job["ProgramArguments"]), dict(job.get("EnvironmentVariables", {}))
        except Exception as error:
            raise ServeError(
                f"{self.plist} cannot be read ({describe(error)}): run `mlxserve service install`"
            ) from None

    def state(self) -> dict[str, str] | None:
        """The top-level fields of `launchctl print`, or None if the job is not loaded."""
        report = _launchctl("print", self._target)
        if report.returncode:
            return None
        return dict(re.findall(r"^\t(\w[\w ]*) = (.*)$", report.stdout, re.MULTILINE))

    def start(self) -> None:
        """Enable and load the job."""
        # Otherwise a job that was disabled, in System Settings or by launchctl, would stay off.
        _launchctl("enable", self._target)
        done = _launchctl("bootstrap", self._domain, str(self.plist))
        if done.returncode:
            cause = " ".join(done.stderr.split())
            raise ServeError(
                f"launchd would not start the service ({cause}): log in at the Mac's own screen, "
                "allow it under System Settings > General > Login Items, and run "
                "`mlxserve service restart`"
            )

    def stop(self) -> None:
        """Unload the job, and wait until it has gone."""
        state = self.state()
        if state is None:
            return
        done = _launchctl("bootout", self._target)
        # `bootout` can return while requests still drain, and the label is taken until they end.
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        if state.get("exit timeout", "").isdigit():
            deadline += int(state["exit timeout"])
        while self.state() is not None:
            if time.monotonic() > deadline:
                cause = " ".join(done.stderr.split()) or "it is still running"
                raise ServeError(f"launchd has not stopped the service ({cause}): try again")
            time.sleep(0.1)


def _launchctl(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["launchctl", *words], capture_output=True, text=True, errors="replace")
