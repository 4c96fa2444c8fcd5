import asyncio
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxserve.core.errors import ServeError
from mlxserve.media.budget import Budget, MustYield


def test_what_can_never_fit_is_refused_without_waiting():
    async def scenario():
        budget = Budget(10)
        await budget.grow(budget.enter(), 10)
        await budget.grow(budget.enter(), 11)

    with pytest.raises(ServeError, match="--media-memory"):
        asyncio.run(scenario())


def test_a_small_request_does_not_overtake_a_large_one():
    async def scenario():
        budget, order = Budget(10), []
        holder = budget.enter()
        await budget.grow(holder, 6)

        async def ask(size):
            age = budget.enter()
            await budget.grow(age, size)
            order.append(size)
            budget.shrink_to(age, 0)

        waiting = asyncio.gather(ask(10), ask(1))
        await asyncio.sleep(0)
        assert (order, budget.waiting) == ([], 2)
        budget.shrink_to(holder, 0)
        await waiting
        return order

    assert asyncio.run(scenario()) == [10, 1]


requests = st.tuples(st.lists(st.integers(0, 4), min_size=1, max_size=3), st.integers(0, 60))


@given(st.lists(requests, max_size=8))
def test_requests_that_grow_in_stages_never_deadlock_or_overdraw(plans):
    async def scenario():
        budget = Budget(12)

        async def run(stages):
            age = budget.enter()
            while True:
                try:
                    with contextlib.suppress(MustYield):
                        for size in stages:
                            await budget.grow(age, size)
                            assert budget.reserved <= 12
                            await asyncio.sleep(0)
                        return
                finally:
                    budget.shrink_to(age, 0)

        tasks = [asyncio.create_task(run(stages)) for stages, _ in plans]
        for turn in range(500):
            for task, (_, cancel_at) in zip(tasks, plans, strict=True):
                if turn == cancel_at < 15:
                    task.cancel()
            await asyncio.sleep(0)
        assert all(task.cancelled() or task.result() is None for task in tasks)
        assert (budget.reserved, budget.waiting) == (0, 0)

    asyncio.run(scenario())
