"""The media memory budget is fair, never overdrawn, and never deadlocks."""

import asyncio
import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from mlxserve.media.budget import BudgetPreempted, MediaBudget
from mlxserve.protocol.errors import ServeError


def test_what_can_never_fit_is_refused_without_waiting():
    async def scenario():
        budget = MediaBudget(10)
        await budget.grow(budget.enter(), 10)
        await budget.grow(budget.enter(), 11)

    with pytest.raises(ServeError, match="--media-memory"):
        asyncio.run(scenario())


def test_a_small_request_does_not_overtake_a_large_one():
    async def scenario():
        budget, order = MediaBudget(10), []
        holder = budget.enter()
        await budget.grow(holder, 6)

        async def ask(size):
            ticket = budget.enter()
            await budget.grow(ticket, size)
            order.append(size)
            budget.shrink_to(ticket, 0)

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
        budget = MediaBudget(12)

        async def run(stages):
            ticket = budget.enter()
            while True:
                try:
                    with contextlib.suppress(BudgetPreempted):
                        for size in stages:
                            await budget.grow(ticket, size)
                            assert budget.reserved <= 12
                            await asyncio.sleep(0)
                        return
                finally:
                    budget.shrink_to(ticket, 0)

        tasks = [asyncio.create_task(run(stages)) for stages, _ in plans]
        for turn in range(500):
            for task, (_, cancel_at) in zip(tasks, plans, strict=True):
                if turn == cancel_at < 15:
                    task.cancel()
            await asyncio.sleep(0)
        assert all(task.cancelled() or task.result() is None for task in tasks)
        assert (budget.reserved, budget.waiting) == (0, 0)

    asyncio.run(scenario())


class BudgetMachine(RuleBasedStateMachine):
    """Four requests that reserve, wait and finish in a random order."""

    def __init__(self):
        super().__init__()
        self.loop, self.budget = asyncio.new_event_loop(), MediaBudget(12)
        self.tickets = [self.budget.enter() for _ in range(4)]
        self.growing, self.granted = {}, dict.fromkeys(self.tickets, 0)

    def settle(self):
        for _ in range(8):
            self.loop.run_until_complete(asyncio.sleep(0))

    async def grow(self, ticket, size):
        try:
            await self.budget.grow(ticket, size)
            self.granted[ticket] += size
        except (BudgetPreempted, ServeError, asyncio.CancelledError):
            self.release(ticket)
        finally:
            del self.growing[ticket]

    def release(self, ticket):
        self.granted[ticket] = 0
        self.budget.shrink_to(ticket, 0)

    @rule(ticket=st.integers(0, 3), size=st.integers(0, 8))
    def ask(self, ticket, size):
        if ticket not in self.growing:
            self.growing[ticket] = self.loop.create_task(self.grow(ticket, size))
        self.settle()

    @rule(ticket=st.integers(0, 3))
    def finish(self, ticket):
        if ticket in self.growing:
            self.growing[ticket].cancel()
        else:
            self.release(ticket)
        self.settle()

    @invariant()
    def it_is_what_was_granted_and_never_overdrawn(self):
        assert self.budget.reserved == sum(self.granted.values()) <= 12

    @invariant()
    def whoever_waits_does_so_for_someone_who_does_not(self):
        working = [
            ticket for ticket, size in self.granted.items() if size and ticket not in self.growing
        ]
        assert working or not self.growing

    def teardown(self):
        for ticket in self.tickets * 2:
            self.finish(ticket)
        self.loop.close()
        assert (self.budget.reserved, self.budget.waiting) == (0, 0)


TestBudget = BudgetMachine.TestCase
TestBudget.settings = settings(max_examples=60, stateful_step_count=30)
