"""What was decoded is used again: by its own client only, and within the budget."""

import asyncio
import contextlib
import io
from collections import Counter

import pytest

from mlxserve.media import document, video
from mlxserve.media.loader import Audience, MediaLoader
from mlxserve.media.narration import Transcriber
from mlxserve.protocol.client import CLIENT
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.notices import collect_notices
from mlxserve.protocol.parts import Source, VisionSpec
from mlxserve.protocol.transcription import Segment
from mlxserve.settings.declared import Settings
from tests.support import documents
from tests.support.media import clip, noise, with_sound

TALK = clip([noise(0), noise(1)], setup=with_sound(1))


class Rig:
    """A loader that counts its decoding, with a speech model that always hears the same."""

    def __init__(self, monkeypatch, **settings):
        self.settings = Settings(**settings)
        self.loader = MediaLoader(self.settings, None)
        self.calls = Counter()
        self.failure = None
        for module, name in ((video, "decode"), (document, "read_pdf")):
            monkeypatch.setattr(module, name, self._counted(name, getattr(module, name)))

    def _counted(self, name, function):
        def counted(*arguments):
            self.calls[name] += 1
            return function(*arguments)

        return counted

    async def _transcribe(self, _):
        self.calls["transcribe"] += 1
        if self.failure:
            raise self.failure
        return [Segment(0, 1, "Hello")]

    async def _find(self):
        return Transcriber("one", self._transcribe)

    def load(self, content, kind="video", client="", **options):
        async def run():
            CLIENT.set(client)
            self.notices = collect_notices()
            source = Source("part", io.BytesIO(content), kind, **options)
            audience = Audience(VisionSpec(), None, self._find)
            with contextlib.closing(self.loader.job()) as job:
                (loaded,) = await self.loader.load(job, [source], self.settings, audience)
                budget = self.loader.budget
                assert budget.reserved + budget.cache.size <= budget.limit
                return loaded, dict(job.content)

        return asyncio.run(run())


@pytest.mark.parametrize(
    ("kind", "content"),
    [("video", TALK), ("document", documents.pdf("Sales", (255, 0, 0)))],
    ids=["clip", "PDF"],
)
def test_it_is_decoded_once_for_each_client(monkeypatch, kind, content):
    rig = Rig(monkeypatch)
    first = rig.load(content, kind)
    once = rig.calls.copy()
    assert once == ({"decode": 1, "transcribe": 1} if kind == "video" else {"read_pdf": 2})
    assert (rig.load(content, kind), rig.calls) == (first, once)
    assert (rig.load(content, kind, client="other"), rig.calls) == (first, once + once)


def test_other_options_get_other_frames_and_the_same_transcript(monkeypatch):
    rig = Rig(monkeypatch)
    assert len(rig.load(TALK)[0].frames) == 2
    fewer, _ = rig.load(TALK, max_frames=1)
    assert (len(fewer.frames), fewer.speech[0].text) == (1, "Hello")
    assert rig.calls == {"decode": 2, "transcribe": 1}


def test_the_cache_gives_way_to_a_request(monkeypatch):
    rig = Rig(monkeypatch, media_memory=300_000)
    clips = [clip([noise(seed, 64, 64)]) for seed in range(12)]
    for content in [*clips, clips[-1]]:
        rig.load(content)
    assert rig.calls["decode"] == 12
    rig.load(clips[0])
    assert rig.calls["decode"] == 13


def test_frames_are_thinned_to_the_memory(monkeypatch):
    rig = Rig(monkeypatch, media_memory=1_500_000)
    loaded, _ = rig.load(clip([noise(seed) for seed in range(100)]), fps=2)
    assert len(loaded.frames) == 25
    assert "all but 25 frames of a clip: no more fit in --media-memory" in rig.notices[0].message


def test_the_frames_go_on_if_transcription_fails_and_it_is_tried_again(monkeypatch):
    rig = Rig(monkeypatch)
    rig.failure = ServeError("there is no room")
    loaded, _ = rig.load(TALK)
    assert (len(loaded.frames), loaded.speech) == (2, [])
    assert rig.notices[0].message == "left out the sound of a clip: there is no room"
    rig.failure = None
    assert rig.load(TALK)[0].speech
