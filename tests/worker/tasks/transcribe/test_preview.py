"""A preview at a pause, on the real queue and decoders."""

import numpy as np

from mlxserve.protocol.transcription import RATE, Completed, Preview, TranscriptDelta
from mlxserve.worker.tasks.transcribe.commits import CommitQueue
from tests.worker.tasks.transcribe.test_commits import DECODERS, both_kinds, spoken


@both_kinds
def test_a_preview_has_every_word_and_leaves_its_commit_no_pass(kind):
    queue, events = CommitQueue(DECODERS[kind]()), []
    audio = np.concatenate([spoken(1), spoken(2), spoken(3)[: RATE // 2]])
    queue.append(audio)
    queue.preview()
    while queue.has_work():
        events += queue.step()
    sent = "".join(event.text for event in events if isinstance(event, TranscriptDelta))
    (preview,) = (event for event in events if isinstance(event, Preview))
    assert (preview.samples, (sent + preview.text).strip()) == (len(audio), "w1 w2 w3")
    queue.commit()
    last = queue.step()
    assert isinstance(last[-1], Completed)
    rest = "".join(event.text for event in last if isinstance(event, TranscriptDelta))
    assert sent + rest == "w1 w2 w3"
