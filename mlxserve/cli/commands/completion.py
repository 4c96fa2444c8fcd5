"""`mlxserve completion`: print a shell's completion script, which also offers model names."""

import argparse
from collections.abc import Iterator

import shtab

from mlxserve.cli.arguments import build_parser
from mlxserve.settings.sources import Config

_NAMES = "mlxserve list --quiet 2>/dev/null"
# Not `shtab.cmd`, which would split a name at its spaces, and let bash expand what is in it.
_MODELS = {"bash": "_mlxserve_models", "zsh": "_mlxserve_models", "fish": f"({_NAMES})"}
_PREAMBLES = {
    "bash": f"""
_mlxserve_models() {{
  local name
  {_NAMES} | while IFS= read -r name; do
    printf -v name %q "$name"
    if [[ $name == "$1"* ]]; then printf '%s\\n' "$name"; fi
  done
}}
""",
    "zsh": f"""
_mlxserve_models() {{
  local -a names
  names=(${{(f)"$({_NAMES})"}})
  compadd -M 'm:{{a-z}}={{A-Z}} l:|=*' -a names
}}
""",
}


def main(arguments: argparse.Namespace, config: Config) -> None:
    parser = build_parser()
    kinds = {"MODEL": _MODELS, "FILE": shtab.FILE, "DIR": shtab.DIRECTORY}
    for action in _actions(parser):
        if action.metavar in kinds:
            vars(action)["complete"] = kinds[str(action.metavar)]
    print(shtab.complete(parser, arguments.shell, preamble=_PREAMBLES.get(arguments.shell, "")))


def _actions(parser: argparse.ArgumentParser) -> Iterator[argparse.Action]:
    """Every argument of a parser and of its subcommands."""
    for action in parser._actions:
        yield action
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                yield from _actions(command)
