"""`mlxserve completion`: print a shell's completion script, which also offers model names."""

import argparse

import shtab

from mlxserve.cli.parser import build_parser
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
# Bash ends a word at a colon, which the names of adapters and of many presets have. So the pieces
# are joined for shtab, and what is before the colon is taken off each of its answers.
_BASH_COLONS = """
_mlxserve_with_colons() {
  local words=("${COMP_WORDS[0]}") last=0 word
  for word in "${COMP_WORDS[@]:1:COMP_CWORD}"; do
    if [[ $word == : || ( $word && ${words[last]} == *: ) ]] &&
       [[ $COMP_LINE == *"${words[last]}$word"* ]]; then
      words[last]+=$word
    else
      words[++last]=$word
    fi
  done
  local COMP_WORDS=("${words[@]}") COMP_CWORD=$last
  _shtab_mlxserve
  word=${words[last]}
  if [[ $word == *:* && $COMP_WORDBREAKS == *:* ]]; then
    word=${word%:*}:
    COMPREPLY=("${COMPREPLY[@]#"$word"}")
  fi
}
complete -o bashdefault -F _mlxserve_with_colons mlxserve
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


def main(arguments: argparse.Namespace, config: Config) -> None:
    parser = build_parser()
    _add_completers(parser)
    print(shtab.complete(parser, arguments.shell, preamble=_PREAMBLES.get(arguments.shell, "")))
    if arguments.shell == "bash":
        print(_BASH_COLONS)


def _add_completers(parser: argparse.ArgumentParser) -> None:
    """Tell shtab what to offer for each argument of a parser and of its subcommands."""
    completers = {"MODEL": _MODELS, "FILE": shtab.FILE, "DIR": shtab.DIRECTORY}
    positionals = [action for action in parser._actions if not action.option_strings]
    takes_files = any(action.metavar == "FILE" for action in positionals)
    for action in parser._actions:
        if takes_files and action in positionals:
            # The model before the files can be left out.
            vars(action)["complete"] = shtab.FILE
        elif action.metavar in completers:
            vars(action)["complete"] = completers[str(action.metavar)]
        elif isinstance(action.choices, dict):
            for command in action.choices.values():
                _add_completers(command)
