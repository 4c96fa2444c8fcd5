"""The workload of a coding agent, which writes code, rewrites it, and later writes it again."""

from mlxserve.bench.client import tokens_per_second
from mlxserve.bench.conversation import Conversation
from mlxserve.bench.trial import Trial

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


async def twenty_requests(trial: Trial) -> None:
    """Measure 20 requests in turn: four on each task, and then each task's first once more."""
    tasks = trial.take(_TASKS, _TASKS_IN_A_RUN)
    questions = [f"Write a Python function that {task}." for task in tasks]
    max_tokens = trial.plan.reply_tokens
    replies = []
    for question in questions:
        conversation = Conversation(trial.client)
        for message in (question, *_EDITS):
            replies.append(await conversation.say(message, max_tokens, ignore_eos=False))
        replies.append(await conversation.say(_SUMMARY, _SUMMARY_TOKENS, ignore_eos=False))
    for question in questions:
        replies.append(await trial.client.chat(question, max_tokens, ignore_eos=False))
    trial.record("a coding agent's 20 requests", "tokens/s", tokens_per_second(replies))
