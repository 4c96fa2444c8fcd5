"""The workload of a coding agent, which writes code, rewrites it, and later writes it again."""

import itertools
from collections.abc import Callable

from mlxserve.bench.client import Client, Timing, tokens_per_second

_TASKS = (
    "merges two sorted lists into one sorted list",
    "counts how often each word occurs in a file",
    "checks whether the brackets in a string are balanced",
    "converts a Roman numeral to an integer",
    "finds the longest common prefix of some strings",
    "flattens a nested dictionary, joining its keys with dots",
    "computes the moving average of a list of numbers",
    "parses a duration such as 1h30m into seconds",
    "groups a list of file names by their extension",
    "transposes a matrix that is given as a list of rows",
    "compresses a string by run-length encoding",
    "finds the second largest number in a list",
)
_TASKS_IN_A_RUN = 4
_EDITS = (
    "Rename the function to `solve`, and give the whole code again.",
    "Add type hints, and give the whole code again.",
)
_SUMMARY = "Write a commit message for this change, in one sentence."
_SUMMARY_TOKENS = 32


class CodingWorkload:
    """Each run takes the next tasks of a list, so all servers get the same ones."""

    def __init__(
        self, client: Client, reply_tokens: int, record: Callable[[str, str, float], None]
    ) -> None:
        self._client, self._reply_tokens, self._record = client, reply_tokens, record
        self._tasks = itertools.cycle(_TASKS)

    async def run(self) -> None:
        """Measure 20 requests in turn: four on each task, and then each task's first once more."""
        tasks = itertools.islice(self._tasks, _TASKS_IN_A_RUN)
        questions = [f"Write a Python function that {task}." for task in tasks]
        replies = []
        for question in questions:
            history: list[dict[str, str]] = []
            for message in (question, *_EDITS):
                replies.append(await self._ask(message, self._reply_tokens, history))
            replies.append(await self._ask(_SUMMARY, _SUMMARY_TOKENS, history))
        for question in questions:
            replies.append(await self._ask(question, self._reply_tokens, []))
        self._record("a coding agent's 20 requests", "tokens/s", tokens_per_second(replies))

    async def _ask(self, message: str, max_tokens: int, history: list[dict[str, str]]) -> Timing:
        """Take a turn, and add it to the history."""
        reply = await self._client.chat(message, max_tokens, history=history, ignore_eos=False)
        history.append({"role": "user", "content": message})
        history.append({"role": "assistant", "content": reply.text})
        return reply
