"""Random conversations in one busy engine, each reply against a fresh engine with no caches."""

import random

import pytest

from mlxserve.engine import limits, scheduler
from mlxserve.engine.kv_cache import prefix
from mlxserve.engine.kv_cache.disk.store import DiskStore
from mlxserve.engine.prefill_budget import PrefillBudget
from mlxserve.engine.sequence import Sequence
from mlxserve.models import arrays
from mlxserve.settings.declared import Settings
from mlxserve.system.disk_cache import DiskCacheFolder
from tests.support.engine import Rig, count_passes, reply, text_model
from tests.support.reference import TOLERANCE

NUM_REQUESTS = 60
MAX_PROMPT = 260
SAMPLING = [{"temperature": 0}, {"top_p": 0.9}, {"frequency_penalty": 1.0}]


class Clients:
    """Start, continue, fork and cancel conversations at random."""

    def __init__(self, rig, seed):
        self._rig, self._random = rig, random.Random(seed)
        # Each request, with its options.
        self.requests = {}

    def act(self):
        unfinished = [sequence for sequence in self.requests if not sequence.is_done]
        if unfinished and self._random.random() < 0.03:
            self._random.choice(unfinished).finished = True
        while len(self.requests) < NUM_REQUESTS and self._random.random() < 0.2:
            self._ask()

    def _ask(self):
        history = []
        if self.requests and self._random.random() < 0.8:
            history = list(self._random.choice(list(self.requests)).tokens)
        if self._random.random() < 0.4 or len(history) > MAX_PROMPT:
            history = history[: self._random.randint(0, min(len(history), MAX_PROMPT))]
        # From few tokens, so that there is something to draft.
        message = self._random.choices(range(6), k=self._random.choice([1, 3, 20, 90]))
        options = self._random.choice(SAMPLING) | {
            "max_tokens": self._random.randint(1, 14),
            "seed": len(self.requests),
            "logit_bias": dict.fromkeys(range(3), 4.0),
        }
        sequence = self._rig.add(history + message, boundaries=[len(history)], **options)
        self.requests[sequence] = options


@pytest.mark.parametrize(
    ("family", "draft", "seed"),
    [
        ("llama", None, 0),
        ("gpt-oss", None, 1),
        ("qwen3.5", None, 2),
        ("qwen3.5", None, 3),
        ("gemma3", "llama", 4),
    ],
)
def test_no_reply_depends_on_what_else_the_engine_does(
    models, family, draft, seed, tmp_path, monkeypatch
):
    chance = random.Random(seed)
    # So that prompts this short meet everything that long ones do.
    monkeypatch.setattr(limits, "GROUP_SLACK", 20)
    monkeypatch.setattr(limits, "LONE_TOKENS", 150)
    monkeypatch.setattr(scheduler, "DRAFT_SHARE", 0.5)
    for module in (arrays, prefix):
        monkeypatch.setattr(module, "LONG_TOKENS", 100)
    monkeypatch.setattr(PrefillBudget, "chunk_size", lambda *_: chance.choice([16, 48, 128]))
    folder = DiskCacheFolder(Settings(cache_dir=str(tmp_path), disk_cache_size=2**26))
    rig = Rig(
        models / family,
        max_batch=5,
        widths=[1, 1, 3, 6],
        disk=None if draft else DiskStore(folder, "model"),
        draft=draft and text_model(models / draft),
        # So that no time decides anything, and a seed is a whole run but for the disk's thread.
        clock=lambda: 0.0,
    )
    bounds, clients = rig.engine.scheduler.limits, Clients(rig, seed)
    longest = Sequence(tokens=[0] * (MAX_PROMPT + 120), max_tokens=1)
    room_for_one = bounds.bytes_for([longest], bounds.headroom)
    with monkeypatch.context() as patch:
        passes = count_passes(rig.runner.model, patch)
        while len(clients.requests) < NUM_REQUESTS or rig.engine.busy:
            clients.act()
            if chance.random() < 0.15:
                share = chance.choice([0.2, 0.5, 1, 3, 6, 6])
                rig.engine.set_cache_budget(int(share * room_for_one))
            rig.step()
    rig.engine.close()

    requests = clients.requests
    assert rig.engine.preemptions and rig.engine.num_mixed_passes
    assert any(len(set(counts)) > 2 for counts in passes)
    assert any(0 < sequence.accepted < sequence.drafted for sequence in requests)
    assert any(sequence.num_cached > 20 for sequence in requests)
    assert any(sequence.num_generated < sequence.max_tokens for sequence in requests)
    monkeypatch.undo()
    for sequence, options in requests.items():
        assert sequence.finished or sequence.num_generated == sequence.max_tokens
        fresh = Rig(models / family, prefix_bytes=0)
        expected = fresh.run(sequence.tokens[: sequence.prompt_length], **options)
        assert reply(sequence) == reply(expected)[: sequence.num_generated]
        for ours, theirs in zip(rig.scored(sequence), fresh.scored(expected), strict=False):
            assert ours[0][1] == pytest.approx(theirs[0][1], abs=TOLERANCE)
