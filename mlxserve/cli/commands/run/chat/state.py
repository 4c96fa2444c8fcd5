"""The state of a chat, and the turns that change it. A turn that gets no answer changes nothing."""

from dataclasses import replace

from mlxserve.cli.commands.run.answer import Answer, aside, usage_summary
from mlxserve.cli.commands.run.backend import Backend
from mlxserve.cli.commands.run.conversation import Attachment, Conversation, Json, user_message
from mlxserve.cli.commands.run.files import attachment
from mlxserve.cli.terminal import one_line
from mlxserve.protocol.capabilities import UnsupportedInputs
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.events import Done


class ChatState:
    """A conversation with a model, and the attachments that wait for the next message."""

    def __init__(self, backend: Backend, conversation: Conversation) -> None:
        self._backend = backend
        self.conversation = conversation
        self.attached: list[Attachment] = []
        # How many of the first messages no longer fit in the context. /save still writes them.
        self._trimmed = 0

    @property
    def unsupported_inputs(self) -> UnsupportedInputs:
        return self._backend.entry.unsupported_inputs

    def list_models(self) -> str:
        """The models to choose from, with a star before the one that answers."""
        current = self._backend.entry.id
        names = self._backend.model_names()
        return "\n".join(f"{'*' if name == current else ' '} {one_line(name)}" for name in names)

    async def switch_model(self, name: str) -> None:
        """Go on with the conversation on another model, whose context may hold all of it."""
        await self._backend.switch(name)
        self._trimmed = 0
        aside(f"Now answering: {one_line(self._backend.entry.id)}")

    async def attach(self, kind: str, location: str) -> None:
        await self.add(attachment(kind, location))

    async def add(self, item: Attachment) -> None:
        """Attach a file to the next message.

        It is decoded now, so that a bad file is refused before a question is typed about it.
        """
        trial = Conversation(messages=[user_message("", [item])])
        try:
            await self._backend.check(trial)
        except ServeError as error:
            raise ServeError(trial.explain(error, {})) from None
        self.attached.append(item)
        aside(f"Attached {item.label}")

    async def send(self, text: str) -> None:
        """Send a user message with the waiting attachments, and print the answer."""
        messages = [*self.conversation.messages, user_message(text, self.attached)]
        await self._answer(messages, takes_attached=True)

    async def retry(self) -> None:
        """Answer the last question again, replacing its answer."""
        messages = self.conversation.messages[: self._last_question() + 1]
        await self._answer(messages, takes_attached=False)

    def undo(self) -> str:
        """Drop the last attachment, or else the last question, and say which was dropped."""
        if self.attached:
            return f"Dropped {self.attached.pop().label}"
        del self.conversation.messages[self._last_question() :]
        if self._trimmed >= len(self.conversation.messages):
            self._trimmed = 0
        return "Took back the last question and its answer"

    def restart(self, messages: list[Json]) -> None:
        """Replace the conversation's messages."""
        self.conversation.messages = messages
        self.attached = []
        self._trimmed = 0

    def _last_question(self) -> int:
        questions = _questions(self.conversation.messages)
        if not questions:
            raise ServeError("nothing has been asked yet")
        return questions[-1]

    async def _answer(self, messages: list[Json], takes_attached: bool) -> None:
        """Stream an answer, leaving out the oldest turns until the prompt fits the context."""
        answer, trimmed = Answer(), self._trimmed
        done: Done | None = None
        try:
            while done is None:
                sent = replace(self.conversation, messages=messages[trimmed:])
                try:
                    done = await answer.stream(self._backend.generate(sent))
                except ServeError as error:
                    later_questions = _questions(sent.messages)[1:]
                    if error.fault is not Fault.CONTEXT_EXCEEDED or not later_questions:
                        raise ServeError(sent.explain(error, {})) from None
                    # Half at a time, so that the next turns find their start in the prefix cache.
                    trimmed += later_questions[(len(later_questions) - 1) // 2]
        finally:
            # An interrupted answer is kept, since it is on the screen and may be asked about.
            if done or answer.text:
                self.conversation.messages = [*messages, _reply(answer)]
                if takes_attached:
                    self.attached = []
                if trimmed > self._trimmed:
                    aside(f"The context is full: the first {trimmed} messages are left out")
                self._trimmed = trimmed
        summary = usage_summary(done)
        if answer.cut_off:
            summary += ", and cut off by the token limit"
        aside(summary)


def _questions(messages: list[Json]) -> list[int]:
    """The indexes of the user's messages."""
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def _reply(answer: Answer) -> Json:
    message = {"role": "assistant", "content": answer.text}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    return message
