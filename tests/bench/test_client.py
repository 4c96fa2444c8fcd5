"""The benchmark's client, against a stream whose text holds a line separator."""

import asyncio

from mlxserve.bench.client import Client


def test_a_line_separator_in_a_reply_does_not_split_its_frame(server):
    schema = {"const": "a\u2028b"}
    response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}

    async def ask():
        async with Client(server.url, "llama") as client:
            return await client.chat("Hi", 32, response_format=response_format, ignore_eos=False)

    assert asyncio.run(ask()).text == '"a\u2028b"'
