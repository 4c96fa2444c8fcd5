"""The commit rules, on the real queue and decoders. Fake models read a level as a word."""

import itertools
from collections import deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlxserve.protocol.transcription import (
    RATE,
    Completed,
    Progress,
    Segment,
    TranscriptDelta,
    TranscriptionOptions,
)
from mlxserve.worker.tasks.transcribe.commits import CommitQueue
from mlxserve.worker.tasks.transcribe.streaming import StreamingDecoder
from mlxserve.worker.tasks.transcribe.windowed import EncodedWindow, WindowedDecoder

LIVE = TranscriptionOptions(live=True)


def spoken(number):
    """Half a second at this word's level, and a pause."""
    return np.repeat(np.float32([0.3 + number / 2048, 0]), [RATE // 2, RATE // 3])


def words_in(samples, before=0.0):
    starts = np.flatnonzero(np.diff(samples, prepend=before) > 0.2)
    return [(at, f" w{round((samples[at] - 0.3) * 2048)}") for at in starts]


class FakeRecognizer:
    def encode(self, samples, options, prior):
        yield
        return EncodedWindow("en", self.decode(samples))

    def decode(self, samples):
        yield
        return [Segment(at / RATE, at / RATE + 0.5, word) for at, word in words_in(samples)]

    def first_speech(self, samples):
        return next(iter(np.flatnonzero(samples)), None)


class FakeStreamingModel:
    lead_frames, delay_frames = 2, 6

    def stream(self):
        return FakeStreamingModel()

    def __init__(self):
        self._late, self._level = deque([""] * self.delay_frames), 0.0

    def step(self, samples):
        self._late.append("".join(word for _, word in words_in(samples, self._level)))
        self._level = samples[-1]
        return self._late.popleft().encode()


DECODERS = {
    "windowed": lambda options=LIVE: WindowedDecoder(FakeRecognizer(), FakeRecognizer(), options),
    "streaming": lambda options=LIVE: StreamingDecoder(FakeStreamingModel(), options),
}
both_kinds = pytest.mark.parametrize("kind", DECODERS)

ITEMS = st.fixed_dictionaries(
    {
        "words": st.sampled_from([0, 1, 2, 5, 45]),
        "cuts": st.lists(st.floats(0, 1), max_size=6),
        "clear": st.sampled_from([False, False, False, True]),
    }
)
# How many steps the decoder gets after each message: none while it is slow, many while it is fast.
delays = st.lists(st.sampled_from([0, 0, 1, 3, 40, 900]), min_size=1, max_size=8)


def check_the_rules(queue, items, delays):
    events, steps, numbers, expected = [], itertools.cycle(delays), itertools.count(), {}

    def work(count):
        for _ in range(count):
            if not queue.has_work():
                return
            events.extend(queue.step())

    for number, item in enumerate(items):
        words = list(itertools.islice(numbers, item["words"]))
        audio = np.concatenate([np.zeros(0, np.float32), *map(spoken, words)])
        for piece in np.split(audio, sorted(int(cut * len(audio)) for cut in item["cuts"])):
            queue.append(piece)
            work(next(steps))
        if item["clear"]:
            queue.clear()
        else:
            queue.commit()
            expected[number] = " ".join(f"w{word}" for word in words)
        work(next(steps))
    work(100_000)
    assert not queue.has_work()

    text, completed = {}, []
    for event in events:
        if isinstance(event, TranscriptDelta):
            assert event.item not in dict(completed)
            text[event.item] = text.get(event.item, "") + event.text
        elif isinstance(event, Completed):
            completed.append((event.item, text.get(event.item, "")))
    assert completed == list(expected.items())


@both_kinds
@settings(max_examples=150)
@given(items=st.lists(ITEMS, min_size=1, max_size=5), delays=delays)
def test_each_commit_completes_once_in_order_with_its_own_words(kind, items, delays):
    check_the_rules(CommitQueue(DECODERS[kind]()), items, delays)


class CompletesAtCommit(CommitQueue):
    def _head_is_decoded(self):
        return bool(self._commits)


class CompletesWhenDry(CommitQueue):
    """Decodes all that it has, and takes having no more for the end of the oldest item."""

    def commit(self):
        super().commit()
        self._commits = deque(
            commit._replace(end=self._commits[-1].end) for commit in self._commits
        )


@both_kinds
@pytest.mark.parametrize("wrong", [CompletesAtCommit, CompletesWhenDry])
def test_the_rules_catch_a_queue_that_goes_by_timing(kind, wrong):
    back_to_back = [{"words": 2, "cuts": [], "clear": False}] * 2
    check_the_rules(CommitQueue(DECODERS[kind]()), back_to_back, [0])
    with pytest.raises(AssertionError):
        check_the_rules(wrong(DECODERS[kind]()), back_to_back, [0])


@both_kinds
def test_an_item_that_is_never_committed_gets_text_as_it_goes_in_bounded_memory(kind):
    queue, events = CommitQueue(DECODERS[kind]()), []
    for number in range(200):
        queue.append(spoken(number))
        while queue.has_work():
            events += queue.step()
        assert queue.decoder.backlog <= 31 * RATE
    heard = "".join(event.text for event in events if isinstance(event, TranscriptDelta)).split()
    assert len(heard) > 190
    assert heard == [f"w{number}" for number in range(len(heard))]
    assert max(event.samples for event in events if isinstance(event, Progress)) > 130 * RATE


def test_a_commit_drops_an_interim_pass_and_costs_one_pass(monkeypatch):
    passes, encode = [], FakeRecognizer.encode
    monkeypatch.setattr(FakeRecognizer, "encode", lambda *a: passes.append(len(a[1])) or encode(*a))
    queue = CommitQueue(DECODERS["windowed"]())
    queue.append(np.concatenate([spoken(0), spoken(1)]))
    queue.step()
    assert (len(passes), queue.in_mid_pass, queue.urgent) == (1, True, False)
    queue.commit()
    assert queue.urgent
    events = [event for _ in range(3) for event in queue.step()]
    assert (len(passes), events[-1]) == (2, Completed(0, "en", ["en"]))


@both_kinds
def test_a_files_times_do_not_drift(kind):
    queue, segments = CommitQueue(DECODERS[kind](TranscriptionOptions())), []
    queue.append(np.concatenate([*map(spoken, range(300))]))
    queue.commit()
    while queue.has_work():
        segments += [
            segment
            for event in queue.step()
            if isinstance(event, TranscriptDelta)
            for segment in event.segments
        ]
    assert len("".join(segment.text for segment in segments).split()) == 300
    for segment in segments:
        first = int(segment.text.split()[0][1:])
        assert segment.start == pytest.approx(first * len(spoken(0)) / RATE, abs=0.1)


def test_speech_that_a_pass_left_out_gets_another(monkeypatch):
    decode = FakeRecognizer.decode

    def lazy(*arguments):
        return (yield from decode(*arguments))[:10]

    monkeypatch.setattr(FakeRecognizer, "decode", lazy)
    items = [{"words": 45, "cuts": [], "clear": False}]
    check_the_rules(CommitQueue(DECODERS["windowed"]()), items, [0])


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("language", "windows"),
    [(None, [(5, None), (4, ("en", 2)), (1, ("en", 100))]), ("en", [(10, None)])],
)
def test_a_long_pause_ends_a_window_unless_the_language_is_given(
    monkeypatch, live, language, windows
):
    seen, encode = [], FakeRecognizer.encode

    def watched(self, samples, options, prior):
        seen.append((len(words_in(samples)), prior))
        return encode(self, samples, options, prior)

    monkeypatch.setattr(FakeRecognizer, "encode", watched)
    queue = CommitQueue(DECODERS["windowed"](TranscriptionOptions(language=language, live=live)))
    pause, words = np.zeros(4 * RATE, np.float32), list(map(spoken, range(10)))
    # The first word is too little to tell a language by, and stays with those after it.
    queue.append(
        np.concatenate([words[0], pause, *words[1:5], pause, *words[5:9], pause, words[9]])
    )
    if live:
        # One pass, which is not yet the last.
        for _ in range(3):
            queue.step()
        assert seen == windows[:1]
    else:
        queue.commit()
        while queue.has_work():
            queue.step()
        assert seen == windows
