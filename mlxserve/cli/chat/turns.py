"""A conversation's turns with a model. A turn that gets no answer changes nothing."""

from dataclasses import replace

from mlxserve.cli.answer import Answer, aside, counts
from mlxserve.cli.chat.files import attachment
from mlxserve.cli.conversation import Attachment, Conversation, Json, question
from mlxserve.core.errors import Fault, ServeError
from mlxserve.core.events import Done
from mlxserve.hub.entry import Entry
from mlxserve.router.router import Router


class Turns:
    def __init__(self, router: Router, entry: Entry, conversation: Conversation) -> None:
        self.router = router
        self.entry = entry
        self.conversation = conversation
        # For the next message.
        self.attached: list[Attachment] = []
        # How many of the first messages no longer fit in the context. /save still writes them.
        self._forgotten = 0

    async def attach(self, kind: str, location: str) -> None:
        """It is decoded now, so that a bad file is refused before a question is typed about it."""
        item = attachment(kind, location)
        trial = Conversation(messages=[question("", [item])])
        try:
            await self.router.generation.count_tokens(self.entry, trial.request())
        except ServeError as error:
            raise ServeError(trial.explain(error, {})) from None
        self.attached.append(item)
        aside(f"Attached {item.label}")

    async def say(self, text: str) -> None:
        await self._answer([*self.conversation.messages, question(text, self.attached)], True)

    async def retry(self) -> None:
        await self._answer(self.conversation.messages[: self._last_question() + 1], False)

    def undo(self) -> str:
        if self.attached:
            return f"Dropped {self.attached.pop().label}"
        del self.conversation.messages[self._last_question() :]
        if self._forgotten >= len(self.conversation.messages):
            self._forgotten = 0
        return "Took back the last question and its answer"

    def restart(self, messages: list[Json]) -> None:
        self.conversation.messages, self.attached, self._forgotten = messages, [], 0

    def _last_question(self) -> int:
        if not (questions := _questions(self.conversation.messages)):
            raise ServeError("nothing has been asked yet")
        return questions[-1]

    async def _answer(self, messages: list[Json], takes_attached: bool) -> None:
        answer, forgotten = Answer(), self._forgotten
        done: Done | None = None
        try:
            while done is None:
                sent = replace(self.conversation, messages=messages[forgotten:])
                try:
                    done = await answer.stream(self.router, self.entry, sent.request())
                except ServeError as error:
                    later = _questions(sent.messages)[1:]
                    if error.fault is not Fault.CONTEXT_EXCEEDED or not later:
                        raise ServeError(sent.explain(error, {})) from None
                    # Half at a time, so that the next turns find their start in the prefix cache.
                    forgotten += later[(len(later) - 1) // 2]
        finally:
            # What was said before an interruption is on the screen, and may be asked about.
            if done or answer.text:
                self.conversation.messages = [*messages, _reply(answer)]
                self.attached = [] if takes_attached else self.attached
                if forgotten > self._forgotten:
                    aside(f"The context is full: the first {forgotten} messages are left out")
                self._forgotten = forgotten
        aside(counts(done) + (", and cut off by the token limit" if answer.cut_off else ""))


def _questions(messages: list[Json]) -> list[int]:
    return [index for index, each in enumerate(messages) if each["role"] == "user"]


def _reply(answer: Answer) -> Json:
    reasoning = {"reasoning_content": answer.reasoning} if answer.reasoning else {}
    return {"role": "assistant", "content": answer.text} | reasoning
