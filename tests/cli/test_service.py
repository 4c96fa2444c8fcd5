"""`mlxserve service`, against a fake launchctl that records its calls and keeps one job's state."""

import os
import plistlib
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

import mlxserve
from mlxserve.bench.process import free_port
from tests.support.hub import assert_fails, write

LAUNCHCTL = """#!/bin/sh
cd "$HOME"
[ "$1" = print ] || echo "$*" >> calls
case $1 in
  bootstrap)
    if [ -e loaded ] || [ -e refuse ]; then echo "Bootstrap failed: 5" >&2; exit 5; fi
    printf '{\\n\\tpid = 42\\n\\tinner = {\\n\\t\\tpid = 7\\n\\t}\\n}' > loaded;;
  bootout) touch leaving;;
  print)
    cat loaded || exit 113
    # A job outlives the bootout that ends it.
    if [ -e leaving ]; then rm leaving loaded; fi;;
esac
"""
DOMAIN = f"gui/{os.getuid()}"


@pytest.fixture
def plist(user):
    (write(user.home / "bin", {"launchctl": LAUNCHCTL.encode()}) / "launchctl").chmod(0o755)
    user.variables["PATH"] = f"{user.home / 'bin'}:{os.environ['PATH']}"
    return user.home / "Library" / "LaunchAgents" / "local.mlxserve.plist"


def test_the_job_is_private_and_starts_the_server_that_was_asked_for(user, plist, monkeypatch):
    write(user.home / "Documents" / "R&D <models>" / "name")
    monkeypatch.chdir(user.home / "Documents")
    flags = ["--port", 0, "--models-dir", "R&D <models>", "--api-key", "secret", "--no-speculation"]
    hub = {"HF_TOKEN": "hf_private", "HF_ENDPOINT": "http://127.0.0.1:1", "no_proxy": "127.0.0.1"}
    result = user("service", "install", *flags, **hub, HF_TOKEN_PATH="token", UNRELATED="1")
    assert result.returncode == 0 and "macOS may not let a service read" in result.stderr
    job = plistlib.loads(plist.read_bytes())
    assert plist.stat().st_mode & 0o777 == 0o600
    assert (job["ProcessType"], job["RunAtLoad"], job["KeepAlive"]) == ("Interactive", True, True)
    command, variables = job["ProgramArguments"], job["EnvironmentVariables"]
    assert "--no-speculation" in command and "secret" not in str(command)
    assert variables["HF_HUB_CACHE"] == str(user.cache)
    assert hub.items() <= variables.items() and "UNRELATED" not in variables
    assert variables["HF_TOKEN_PATH"] == str(Path("token").absolute())

    # As launchd would: in another folder, and with none of the shell's variables.
    launch = {"env": variables | {"HOME": str(user.home)}, "cwd": job["WorkingDirectory"]}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **launch) as process:
        try:
            url = next(filter(None, (re.search(r"http://\S+", line) for line in process.stderr)))[0]
            at = ["--port", url.rpartition(":")[2]]
            assert_fails(user("ps", *at), "needs its key", "MLXSERVE_API_KEY")
            result = user("stop", "name", *at, MLXSERVE_API_KEY="secret")
        finally:
            process.terminate()
    assert result.stdout == "name was not loaded\n"


def test_install_status_restart_logs_and_uninstall(user, plist):
    assert_fails(user("service", "restart"), "mlxserve service install")
    port = free_port()
    assert user("service", "install", "--port", port).returncode == 0
    status = user.json("service", "status")
    assert (status["state"], status["pid"]) == ("running", 42)
    assert status["url"] == f"http://127.0.0.1:{port}"
    assert user("service", "restart").returncode == 0

    write(user.home, {"loaded": b"\tlast exit code = 1\n", status["log"]: b"a\nb\nc\n"})
    stopped = user("service", "status")
    assert stopped.returncode == 1 and "mlxserve service logs" in stopped.stderr
    assert re.search(r"last exit +1\n", stopped.stdout)
    assert user("service", "logs", "-n", 2).stdout == "b\nc\n"

    assert user("service", "uninstall").stdout == "Removed the service\n"
    assert list(plist.parent.iterdir()) == []
    assert user.json("service", "status")["state"] == "not installed"
    start = [f"enable {DOMAIN}/local.mlxserve", f"bootstrap {DOMAIN} {plist}"]
    stop = [f"bootout {DOMAIN}/local.mlxserve"]
    assert (user.home / "calls").read_text().splitlines() == [*start, *stop, *start, *stop]


def test_what_could_never_start_is_not_installed(user, plist):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_fails(user("service", "install", "--port", taken.getsockname()[1]), "is in use")
    assert_fails(user("service", "install", "--port", 0, "-m", "absent"), "no model 'absent'")
    assert_fails(user("service", "install", "--port", 0, "--adapter", "tuned"), "add -m")
    assert not plist.exists()


def test_a_running_job_is_not_replaced_by_one_whose_port_is_taken(user, plist):
    assert user("service", "install", "--port", 0).returncode == 0
    before = plist.read_bytes()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_fails(user("service", "install", "--port", taken.getsockname()[1]), "is in use")
    assert plist.read_bytes() == before


def test_a_clone_that_launchd_may_not_read_is_refused_with_the_cure(user, plist):
    clone = user.home / "Downloads" / "clone"
    shutil.copytree(Path(mlxserve.__file__).parent, clone / "mlxserve")
    result = user("service", "install", "--port", 0, PYTHONPATH=clone)
    assert_fails(result, str(clone), "`uv tool install .`")
    assert not plist.exists() and not (user.home / "calls").exists()


def test_launchd_refuses(user, plist):
    write(user.home, {"refuse": b""})
    assert_fails(user("service", "install", "--port", 0), "Bootstrap failed: 5", "Login Items")


def test_without_launchd(user):
    assert_fails(user("service", "install", PATH=user.home), "needs macOS")
    assert list(user.home.iterdir()) == []
