"""Renders replies with each family's real chat template, and parses them back."""

import itertools
import json

from mlxserve.chat.output.parser import OutputParser
from mlxserve.chat.prompt.escape import MARK
from mlxserve.protocol.events import CallDelta, CallStarted, Delta, ReasoningDelta
from mlxserve.protocol.request import ChatPrompt, Message, Reasoning, ToolCall, Tools
from tests.support import families

QUESTION = [Message("user", ["Question"])]
OFFERED = Tools(families.TOOLS)


def thinking(family):
    """Reasoning is on, but for DeepSeek V3.1, whose template writes no earlier turn with any."""
    return Reasoning(enabled=None if family == "deepseek-v3.1" else True)


def markup(family, tools=OFFERED):
    prompt = ChatPrompt(QUESTION, tools=tools, reasoning=thinking(family))
    return families.builder(family).prepare(prompt, {}).markup


def written(family, calls, thought=None, text=""):
    """The text that a model would generate for this turn, according to its chat template."""
    builder, end = families.builder(family), families.ALL[family][3]
    made = [
        ToolCall(f"id{index}", name, json.dumps(given)) for index, (name, given) in enumerate(calls)
    ]
    turn = [
        Message("assistant", [text], reasoning=thought, calls=made),
        *(Message("tool", ["Result"], call_id=call.id) for call in made),
    ]
    before, after = (
        builder.render(ChatPrompt(messages, tools=OFFERED, reasoning=thinking(family)))[0]
        for messages in (QUESTION, QUESTION + turn)
    )
    assert after.startswith(before)
    return after.removeprefix(before).partition(end)[0].replace(MARK, "")


def parsed(markup, reply, cuts=(), truncated=False, guided=False):
    """Parse a reply, fed in pieces split at `cuts`, into its reasoning, text and tool calls."""
    parser, edges = OutputParser(markup, guided=guided), [0, *sorted(cuts), len(reply)]
    events = [
        event for start, end in itertools.pairwise(edges) for event in parser.feed(reply[start:end])
    ]
    events += parser.feed("", final=True, truncated=truncated)
    calls = []
    for event in events:
        if isinstance(event, CallStarted):
            calls.append((event.name, ""))
        elif isinstance(event, CallDelta):
            calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
    thought, text = (
        "".join(event.text for event in events if isinstance(event, kind))
        for kind in (ReasoningDelta, Delta)
    )
    return thought, text, calls


def loaded(calls):
    """The calls, with their arguments decoded from JSON."""
    return [(name, json.loads(arguments)) for name, arguments in calls]
