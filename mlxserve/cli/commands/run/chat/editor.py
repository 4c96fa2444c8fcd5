"""Reads what the user types, with editing, history and completion."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from mlxserve.cli.commands.run.answer import aside
from mlxserve.cli.commands.run.files import KINDS

_FENCE = '"""'
_FILE_COMMANDS = [f"/{name}" for name in (*KINDS, "save", "load")]


class Editor:
    """A multi-line prompt. With no `history` file, lines are remembered only in memory."""

    def __init__(
        self, commands: Mapping[str, str], models: Callable[[], list[str]], history: Path | None
    ) -> None:
        self._session: PromptSession[str] = PromptSession(
            ">>> ",
            multiline=True,
            prompt_continuation="... ",
            key_bindings=_keys(),
            history=_history(history),
            completer=_Completer(commands, models),
            complete_while_typing=False,
            reserve_space_for_menu=4,
            enable_open_in_editor=True,
            enable_suspend=True,
            # Standard output may be a file that is collecting the answers.
            output=create_output(always_prefer_tty=True),
        )

    async def read(self) -> str | None:
        """Read one entry, or None at Ctrl-D. Ctrl-C discards what has been typed."""
        while True:
            try:
                return await self._session.prompt_async(handle_sigint=False)
            except KeyboardInterrupt:
                if not self._session.default_buffer.text:
                    aside("Ctrl-D or /bye leaves")
            except EOFError:
                return None


def unfenced(text: str) -> str | None:
    """What is between triple quotes, if the text is wrapped in them."""
    if len(text) >= 2 * len(_FENCE) and text.startswith(_FENCE) and text.endswith(_FENCE):
        return text[len(_FENCE) : -len(_FENCE)].strip("\n")
    return None


def _keys() -> KeyBindings:
    """Bind Enter to send, unless a triple quote is open, and Alt-Enter to start a new line."""
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        text = event.current_buffer.text.strip().removeprefix("/system").lstrip()
        if text.startswith(_FENCE) and text.count(_FENCE) == 1:
            event.current_buffer.insert_text("\n")
        else:
            event.current_buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _history(path: Path | None) -> History:
    """Open the history file privately, or fall back to memory if it cannot be written."""
    if path is None:
        return InMemoryHistory()
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        aside(f"What you type will not be remembered: {path} cannot be written ({error.strerror})")
        return InMemoryHistory()
    return _PrivateHistory(path)


class _PrivateHistory(FileHistory):
    """A history file that only the user can read, and whose write errors are ignored."""

    def store_string(self, string: str) -> None:
        """Append an entry. A full disk must not lose the message that is being sent."""
        with contextlib.suppress(OSError, UnicodeError):
            # `cache clear` may have removed the file.
            os.close(os.open(self.filename, os.O_RDWR | os.O_CREAT, 0o600))
            super().store_string(string)


class _Completer(Completer):
    """Completes slash commands, and the paths and the models that they take."""

    def __init__(self, commands: Mapping[str, str], models: Callable[[], list[str]]) -> None:
        self._models = models
        self._commands = commands
        self._paths = PathCompleter(expanduser=True)

    def get_completions(self, document: Document, event: CompleteEvent) -> Iterable[Completion]:
        name, space, rest = document.text_before_cursor.partition(" ")
        if not space and name.startswith("/"):
            return self._names(name)
        if name in _FILE_COMMANDS:
            return self._paths.get_completions(Document(rest), event)
        if name == "/model":
            models = [model for model in self._models() if rest.casefold() in model.casefold()]
            return [Completion(model, -len(rest)) for model in models if model.isprintable()]
        return ()

    def _names(self, start: str) -> Iterator[Completion]:
        for usage, meaning in self._commands.items():
            if usage.startswith(start):
                yield Completion(usage.split()[0], -len(start), display_meta=meaning)
