"""Replies as each family's own template writes them, and what the parser makes of a reply."""

import itertools
import json

from mlxserve.core.events import CallDelta, CallStarted, Delta, ReasoningDelta
from mlxserve.core.request import ChatPrompt, Message, Reasoning, ToolCall, Tools
from mlxserve.worker.generate.chat.output.parser import OutputParser
from tests.support import families

QUESTION = [Message("user", ["Question"])]
OFFERED = Tools(families.TOOLS)
THINKING = Reasoning(enabled=True)


def markup(family, tools=OFFERED):
    prompt = ChatPrompt(QUESTION, tools=tools, reasoning=THINKING)
    return families.builder(family).prepare(prompt, {}).markup


def written(family, calls, thought=None, text=""):
    """What the model would have had to generate for the template to be showing its own words."""
    builder, end = families.builder(family), (families.FAMILIES | families.OTHERS)[family][3]
    made = [ToolCall(f"id{n}", name, json.dumps(given)) for n, (name, given) in enumerate(calls)]
    turn = [
        Message("assistant", [text], reasoning=thought, calls=made),
        *(Message("tool", ["Result"], call_id=each.id) for each in made),
    ]
    before, after = (
        builder.render(ChatPrompt(messages, tools=OFFERED, reasoning=THINKING))[0]
        for messages in (QUESTION, QUESTION + turn)
    )
    assert after.startswith(before)
    return after.removeprefix(before).partition(end)[0]


def parsed(markup, reply, cuts=(), truncated=False, guided=False):
    """Its reasoning, its text, and each call's name and arguments."""
    parser, edges = OutputParser(markup, guided=guided), [0, *sorted(cuts), len(reply)]
    events = [each for a, b in itertools.pairwise(edges) for each in parser.feed(reply[a:b])]
    events += parser.feed("", final=True, truncated=truncated)
    calls = []
    for event in events:
        if isinstance(event, CallStarted):
            calls.append((event.name, ""))
        elif isinstance(event, CallDelta):
            calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
    thought, text = (
        "".join(each.text for each in events if isinstance(each, kind))
        for kind in (ReasoningDelta, Delta)
    )
    return thought, text, calls


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
