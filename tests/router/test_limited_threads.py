"""The limit on the threads that search the Hub."""

import asyncio
import threading

from mlxserve.router.background import LimitedThreads


def test_a_thread_counts_after_its_caller_has_left_and_a_waiter_that_leaves_never_runs():
    release, ran = threading.Event(), []

    def blocked():
        release.wait()
        ran.append("first")
        raise OSError

    async def scenario():
        threads = LimitedThreads(1)
        works = blocked, lambda: ran.append("left"), lambda: ran.append("last")
        first, leaving, last = (asyncio.create_task(threads.run(work)) for work in works)
        await asyncio.sleep(0)
        leaving.cancel()
        first.cancel()
        await asyncio.wait([first, leaving])
        # A thread of its own would have had time to start, and to end.
        await asyncio.to_thread(lambda: None)
        assert not ran
        release.set()
        await last

    asyncio.run(scenario())
    assert ran == ["first", "last"]
