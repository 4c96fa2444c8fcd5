"""Installs, controls and describes the launchd agent."""

import argparse
import contextlib
import os
import shlex
import sys
from pathlib import Path
from typing import Any

import mlxserve
from mlxserve.api.server.ports import reachable_url
from mlxserve.cli.commands.service.launchd import LaunchAgent, is_guarded
from mlxserve.cli.flags import typed_flags
from mlxserve.cli.parser import build_parser
from mlxserve.cli.terminal import note, one_line, print_json, print_table
from mlxserve.hub.catalog.catalog import default_folders
from mlxserve.hub.catalog.resolve import with_draft_folders
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import OPTIONS, Settings, variable_name
from mlxserve.settings.sources import Config, load_config
from mlxserve.settings.types import FILE, FOLDER, MODEL, ValueType

# -P keeps files in the home folder from shadowing modules.
_SERVE = ["-P", "-m", "mlxserve", "serve"]
# launchd reads no shell profile. These say where the models, the tokens and the certificates are.
_PATH_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_XET_CACHE",
    "HF_TOKEN_PATH",
    "HUGGINGFACE_HUB_CACHE",
    "XDG_CACHE_HOME",
    "XDG_STATE_HOME",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
)
# These say how the Hugging Face Hub is reached.
_HUB_PREFIXES = ("HF_", "HUGGING_FACE_")
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")


def main(arguments: argparse.Namespace, config: Config) -> None:
    agent = LaunchAgent()
    match arguments.action:
        case "install":
            _install(agent, arguments, config)
        case "uninstall":
            was_there = agent.plist.exists() or agent.state() is not None
            agent.stop()
            agent.plist.unlink(missing_ok=True)
            print("Removed the service" if was_there else "The service was not installed")
        case "restart":
            if not agent.plist.exists():
                raise ServeError("the service is not installed: run `mlxserve service install`")
            # Not `kickstart`, which would not read the plist again.
            agent.stop()
            agent.start()
            print("Restarted the service")
        case "status":
            _status(agent, arguments.json)
        case "logs":
            if not agent.log.exists():
                raise ServeError(f"there is no {agent.log}: run `mlxserve service install`")
            follow = ["-F"] if arguments.follow else []
            os.execvp("tail", ["tail", "-n", str(arguments.lines), *follow, str(agent.log)])


def _install(agent: LaunchAgent, arguments: argparse.Namespace, config: Config) -> None:
    """Check the settings, write the job and start it."""
    from mlxserve.api.server.ports import listen
    from mlxserve.cli import resolve
    from mlxserve.cli.server_setup import check_settings

    settings = config.settings()
    # Fail here, in front of the user, on what would fail at every start. Download here too.
    _require_readable_program()
    check_settings(settings)
    if not _holds_port(agent, settings.port):
        listen(settings.host, settings.port).close()
    folders = [Path(folder).expanduser() for folder in settings.models_dir] or default_folders()
    if settings.model:
        # The job keeps the name as it was typed, and could not ask what it means.
        folders = [resolve.resolve_served(config, may_offer=False).path]
    resolve.resolve_transcriber(settings)
    with_draft_folders(config, resolve.pull_model)

    # Other users can list a command's flags, so the key goes in a variable.
    command = [sys.executable, *_SERVE, *typed_flags(arguments, "api_key", _anchored)]
    agent.write(command, _variables(arguments), settings.drain_timeout)
    agent.stop()
    agent.start()
    print(one_line(f"Installed {agent.plist}"))
    where = f" at {reachable_url(settings.host, settings.port)}" if settings.port else ""
    print(f"The server is starting{where}, and will at each login. See `mlxserve service status`")
    files = [config.path] if config.path and config.path.exists() else []
    for path in filter(is_guarded, [*folders, *files]):
        note(
            f"Warning: macOS may not let a service read {path}. If `mlxserve service logs` says "
            f"so, move it, or give Full Disk Access to {Path(sys.executable).resolve()}"
        )


def _require_readable_program() -> None:
    """Refuse an installation that a service may not read. launchd would restart it for ever."""
    for path in (Path(sys.prefix), Path(sys.executable), Path(mlxserve.__file__).parent):
        if is_guarded(path):
            raise ServeError(
                f"macOS does not let a service read {path}, which this mlxserve runs from. Run "
                "`uv tool install .` in the clone, and then `mlxserve service install` without "
                "`uv run`"
            )


def _holds_port(agent: LaunchAgent, port: int) -> bool:
    """Whether the job that is about to be replaced may be what listens on this port."""
    if agent.state() is None:
        return False
    with contextlib.suppress(ServeError):
        return _settings_of(*agent.read()).port == port
    return True


def _variables(arguments: argparse.Namespace) -> dict[str, str]:
    """The environment variables to copy into the job."""
    variables = {}
    for name, value in os.environ.items():
        if value and name in _PATH_VARIABLES:
            # huggingface_hub expands the variables in these, and the job would not have them.
            variables[name] = _absolute(os.path.expandvars(value))
        elif value and (name.startswith(_HUB_PREFIXES) or name.lower() in _PROXIES):
            variables[name] = value
    for name in ("config", *OPTIONS):
        text = os.environ.get(variable_name(name))
        if not text:
            continue
        items = [text]
        if _type_of(name) is FOLDER:
            items = text.split(os.pathsep)
        variables[variable_name(name)] = os.pathsep.join(_anchored(name, item) for item in items)
    if arguments.api_key is not None:
        variables[variable_name("api_key")] = arguments.api_key
    return variables


def _anchored(name: str, value: str) -> str:
    """Make a setting's value absolute if it is a path, since the service starts elsewhere."""
    value_type = _type_of(name)
    is_model_folder = value_type is MODEL and Path(value).expanduser().is_dir()
    if value and (value_type.is_path or is_model_folder):
        return _absolute(value)
    return value


def _type_of(name: str) -> ValueType:
    """The type of a setting, or of --config."""
    return FILE if name == "config" else OPTIONS[name].type


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _status(agent: LaunchAgent, as_json: bool) -> None:
    """Print the job's state, and raise unless it is running."""
    state = agent.state() or {}
    installed = agent.plist.exists()
    status: dict[str, Any] = {
        "state": "not installed",
        "pid": None,
        "last_exit": state.get("last terminating signal") or state.get("last exit code"),
        "url": None,
        "command": None,
        "plist": str(agent.plist),
        "log": str(agent.log),
    }
    if installed:
        command, variables = agent.read()
        status |= {"state": "stopped", "command": shlex.join(command)}
        settings = _settings_of(command, variables)
        if settings.port:
            status["url"] = reachable_url(settings.host, settings.port)
    if state.get("pid", "").isdigit():
        status |= {"state": "running", "pid": int(state["pid"])}
    if as_json:
        print_json(status)
    else:
        print_table([(name.replace("_", " "), value) for name, value in status.items()])
    if status["pid"]:
        return
    if not installed:
        raise ServeError("the service is not installed: run `mlxserve service install`")
    if not Path(command[0]).exists():
        raise ServeError(f"{command[0]} has gone: run `mlxserve service install` again")
    raise ServeError(
        "the service is not running: see `mlxserve service logs`, then `mlxserve service restart`"
    )


def _settings_of(command: list[str], variables: dict[str, str]) -> Settings:
    """The settings with which the installed job runs."""
    flags, _ = build_parser(only=["serve"]).parse_known_args(["serve", *command[1 + len(_SERVE) :]])
    return load_config(vars(flags), variables).settings()
