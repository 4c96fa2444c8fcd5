"""A stream's keep-alives go by the bytes that were sent, and not by the events behind them."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from mlxserve.api.dialects import answer
from mlxserve.api.dialects.llama_server.replies import LlamaWriter
from mlxserve.api.dialects.ollama.replies import OllamaChatWriter
from mlxserve.api.dialects.responses.compaction import CompactionWriter
from mlxserve.api.dialects.responses.replies import ResponseWriter
from mlxserve.api.dialects.responses.tools import Toolset
from mlxserve.protocol.events import CallDelta, CallStarted, Delta, Heartbeat, Started

CALL = [CallStarted(0, "run"), CallDelta(0, '{"code": "'), *[CallDelta(0, "a")] * 28]
CUSTOM = Toolset(calls={"run": {"type": "custom_tool_call", "name": "run"}})
SEARCH = Toolset(calls={"run": {"type": "tool_search_call"}})


def responses(kind, tools):
    return kind("model", {}, tools, lambda response: None)


@pytest.mark.parametrize(
    ("writer", "events"),
    [
        (OllamaChatWriter("model", None), CALL),
        (responses(ResponseWriter, CUSTOM), CALL),
        (responses(ResponseWriter, SEARCH), CALL),
        (responses(CompactionWriter, Toolset()), [Delta(0, "a")] * 30),
        (LlamaWriter("model", None), [Heartbeat()] * 30),
    ],
    ids=["ollama", "custom tool", "tool search", "compaction", "prefill"],
)
def test_a_writer_that_keeps_events_back_still_sends_something(monkeypatch, writer, events):
    """The clock is simulated, and moves a second with each event."""
    clock, sent_at = SimpleNamespace(now=1), [1]
    monkeypatch.setattr(answer, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def one_each_second():
        for event in [Started(1), *events]:
            yield event
            clock.now += 1

    async def send(message):
        if message.get("body"):
            sent_at.append(clock.now)

    async def stream():
        response = await answer.answer(one_each_second(), writer, stream=True)
        await response({"path": "/"}, None, send)

    asyncio.run(stream())
    gaps = [later - earlier for earlier, later in itertools.pairwise([*sent_at, clock.now])]
    assert max(gaps) == answer.KEEP_ALIVE_SECONDS and len(gaps) < 12
