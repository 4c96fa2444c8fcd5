"""The chat's loop: read a line, and act on it until it is done or Ctrl-C is pressed."""

import asyncio
import logging
import signal

from mlxserve.cli.commands.cache import history_file
from mlxserve.cli.commands.run.answer import aside
from mlxserve.cli.commands.run.backend import Backend
from mlxserve.cli.commands.run.chat.commands import COMMANDS, EXIT_COMMANDS, handle_line
from mlxserve.cli.commands.run.chat.editor import Editor
from mlxserve.cli.commands.run.chat.state import ChatState
from mlxserve.cli.commands.run.conversation import Attachment, Conversation
from mlxserve.cli.terminal import note
from mlxserve.protocol.errors import describe
from mlxserve.router.tasks.gate import require


async def chat(
    backend: Backend, conversation: Conversation, attached: list[Attachment], remember: bool
) -> None:
    """Load the model, and chat until the user leaves."""
    require(backend.entry, "chat")
    state = ChatState(backend, conversation)
    for item in attached:
        await state.add(item)
    await backend.load()
    history = history_file(backend.router.settings) if remember else None
    editor = Editor(COMMANDS, backend.model_names, history)
    aside("Send a message. /help lists the commands, and Ctrl-D leaves")
    await _converse(state, editor)


async def _converse(state: ChatState, editor: Editor) -> None:
    """Read and handle lines. Ctrl-C cancels only the line that is being handled."""
    work: asyncio.Task[None] | None = None

    def interrupt() -> None:
        # Once only, so that a second press does not interrupt the cleanup.
        if work and not work.cancelling():
            work.cancel()

    # While a line is being edited, Ctrl-C is a key and not a signal.
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, interrupt)
    while True:
        line = await editor.read()
        if line is None or line.strip().lower() in EXIT_COMMANDS:
            return
        work = asyncio.create_task(handle_line(state, line))
        await asyncio.wait([work])
        try:
            work.result()
        except asyncio.CancelledError:
            aside("Stopped")
        except BrokenPipeError:
            raise
        except Exception as error:
            # No error in one line may end the chat and lose the conversation.
            logging.getLogger(__name__).debug("the line failed", exc_info=True)
            note(f"Error: {describe(error)}")
