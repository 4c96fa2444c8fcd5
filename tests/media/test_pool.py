"""Cancelling work on the media pool."""

import asyncio
import threading

import pytest

from mlxserve.media.pool import Cancelled, CancelToken, MediaPool


def test_cancelling_sets_the_token_waits_for_the_thread_and_skips_what_is_queued():
    started, ended = threading.Semaphore(0), []

    def work(token):
        started.release()
        try:
            while True:
                token.check()
        finally:
            ended.append(token)

    async def scenario():
        pool, tokens = MediaPool(), [CancelToken() for _ in range(9)]
        tasks = [
            asyncio.create_task(pool.run(token, lambda token=token: work(token)))
            for token in tokens
        ]
        await asyncio.to_thread(started.acquire)
        for task in reversed(tasks):
            task.cancel()
        await asyncio.wait(tasks)
        assert all(task.cancelled() for task in tasks)
        assert tokens[0] in ended
        assert tokens[-1] not in ended
        with pytest.raises(Cancelled):
            await pool.run(tokens[0], list)
        pool.close()

    asyncio.run(scenario())
