"""Decoding recordings and live audio to 16 kHz mono."""

import asyncio
import io
import struct
import wave

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlxserve.media import audio
from mlxserve.media.loader import MediaLoader
from mlxserve.media.microphone import LiveAudioDecoder
from mlxserve.protocol.errors import ServeError
from mlxserve.protocol.notices import collect_notices
from mlxserve.protocol.parts import Source
from mlxserve.settings.declared import Settings
from tests.support.speech import RATE, chirps, recording, with_tracks

TONE = (np.sin(np.arange(3 * RATE) * 2 * np.pi * 440 / RATE) * 8000).astype("<i2")


def decoded(content, start=0.0, end=None, track=None, **settings):
    """Return a file's samples, checking that exactly their memory is reserved and then freed."""

    async def scenario():
        loader = MediaLoader(Settings(**settings), allowlist=None)
        job, source = (
            loader.job(),
            Source("file", io.BytesIO(content), "audio", start=start, end=end, track=track),
        )
        try:
            (sound,) = await loader.load(job, [source], Settings(**settings))
            pcm = job.content[sound.digest]
            owner = pcm.obj if pcm.obj.base is None else pcm.obj.base
            assert loader.budget.reserved == len(pcm) == owner.nbytes
            return np.frombuffer(pcm, "<i2")
        finally:
            job.close()
            await loader.close()
            assert loader.budget.reserved == 0

    return asyncio.run(scenario())


def assert_is_the_tone(samples):
    assert len(samples) / RATE == pytest.approx(3, abs=0.15)
    assert np.abs(np.fft.rfft(samples[RATE : 2 * RATE])).argmax() == 440
    assert np.abs(samples[RATE : 2 * RATE]).max() > 1500


@pytest.mark.parametrize(
    ("format", "codec", "rate", "muxer"),
    [
        ("wav", "pcm_s16le", 8000, {}),
        ("wav", "pcm_s24le", 44100, {}),
        ("wav", "pcm_f32le", 48000, {}),
        ("wav", "pcm_u8", 8000, {}),
        ("wav", "pcm_mulaw", 8000, {}),
        ("flac", "flac", 44100, {}),
        ("mp3", "libmp3lame", 22050, {}),
        ("ogg", "flac", 16000, {}),
        ("ogg", "libopus", 48000, {}),
        # Its index is at the end.
        ("ipod", "aac", 44100, {}),
        ("webm", "libopus", 48000, {"live": "1"}),
        ("aiff", "pcm_s16be", 32000, {}),
    ],
)
@pytest.mark.parametrize("channels", [(1,), (1, 1), (0, 1), (1, -1)])
def test_any_format_rate_and_channels_give_the_same_sound(format, codec, rate, muxer, channels):
    notices = collect_notices()
    assert_is_the_tone(decoded(recording(TONE, format, codec, rate, channels, **muxer)))
    assert not notices


@pytest.mark.parametrize("count", [4, 6, 9])
def test_no_channel_of_a_recorder_is_left_out(count):
    channels = np.zeros((len(TONE), count), "<i2")
    channels[:, 3] = TONE * 4
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((count, 2, RATE, 0, "NONE", ""))
        writer.writeframes(channels.tobytes())
    assert_is_the_tone(decoded(file.getvalue()))


def test_a_gap_in_the_packets_is_silence():
    whole, gapped = io.BytesIO(recording(chirps(10), "webm", "libopus", 48000)), io.BytesIO()
    with av.open(whole) as source, av.open(gapped, "w", format="webm") as target:
        stream = target.add_stream_from_template(source.streams[0])
        for packet in source.demux():
            if packet.pts is not None and not 2 < packet.pts * packet.time_base < 8:
                packet.stream = stream
                target.mux(packet)
    samples = decoded(gapped.getvalue())
    assert len(samples) / RATE == pytest.approx(10, abs=0.1)
    assert not samples[3 * RATE : 7 * RATE].any()


def test_mp3s_that_were_joined_end_to_end():
    joined = recording(chirps(1), "mp3", "libmp3lame") * 12
    notices = collect_notices()
    assert len(decoded(joined)) / RATE == pytest.approx(12.5, abs=1.2)
    assert not notices


@pytest.mark.parametrize("size", [0, 0xFFFFFFFF])
def test_a_wav_that_was_streamed(size):
    content = bytearray(recording(TONE))
    for at in (4, content.index(b"data") + 4):
        content[at : at + 4] = struct.pack("<I", size)
    notices = collect_notices()
    assert np.array_equal(decoded(bytes(content)), TONE)
    assert not notices


@pytest.mark.parametrize("estimate", [0, 100, 10**10])
def test_a_length_is_only_an_estimate(estimate, monkeypatch):
    wrong = property(lambda _: estimate, lambda *_: None)
    monkeypatch.setattr(audio.AudioReader, "estimate", wrong, raising=False)
    sound = chirps(25)
    assert np.array_equal(decoded(recording(sound), media_memory=2**20), sound)


@pytest.mark.parametrize(
    ("format", "codec", "muxer"),
    [
        ("wav", "pcm_s16le", {}),
        ("flac", "flac", {}),
        ("mp3", "libmp3lame", {}),
        ("ogg", "libopus", {}),
        ("webm", "libopus", {}),
        ("ipod", "aac", {"movflags": "frag_keyframe+empty_moov", "frag_duration": "1000000"}),
        ("aiff", "pcm_s16be", {}),
        ("caf", "pcm_s16le", {}),
        ("adts", "aac", {}),
        ("avi", "pcm_s16le", {}),
        ("mpegts", "aac", {}),
    ],
)
def test_a_truncated_file_gives_what_it_has_and_says_so(format, codec, muxer):
    content, notices = recording(chirps(10.1), format, codec, **muxer), collect_notices()
    decoded(content)
    decoded(content[: len(content) // 2 + 1], end=2)
    assert not notices
    seconds = len(decoded(content[: len(content) // 2 + 1])) / RATE
    assert seconds == pytest.approx(5, abs=0.6)
    (notice,) = notices
    assert notice.message == f"the file is truncated: its sound breaks off at {seconds:.1f} s"


def test_damage_in_the_middle_is_reported():
    content, notices = bytearray(recording(chirps(10), "ipod", "aac")), collect_notices()
    content[len(content) // 3 : len(content) // 2] = b"\x55" * (
        len(content) // 2 - len(content) // 3
    )
    assert len(decoded(bytes(content))) / RATE == pytest.approx(10, abs=0.3)
    assert "s of the sound: the file is damaged" in notices[0].message


def test_an_inverted_channel_gives_the_same_samples_whichever_is_louder():
    louder = np.repeat([1.0, 0.9, 1.1], RATE)
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((2, 2, RATE, 0, "NONE", ""))
        writer.writeframes(np.stack([TONE, -TONE * louder], 1).astype("<i2").tobytes())
    assert decoded(file.getvalue()) == pytest.approx(TONE * (1 + louder) / 2, abs=2)


@pytest.mark.parametrize("tags", [(None, None), ("eng", "eng"), (None, "eng")])
def test_tracks_of_one_recording_are_mixed_in_time(tags):
    first, second, notices = chirps(4), chirps(1, seed=1), collect_notices()
    content = with_tracks((second, tags[0], 2), (first, tags[1], 0))
    expected = first / 2
    expected[2 * RATE : 3 * RATE] += second / 2
    assert decoded(content) == pytest.approx(expected, abs=1)
    assert not notices


def test_tracks_in_other_languages_are_named_and_can_be_chosen():
    content, notices = with_tracks((TONE, "eng", 0), (chirps(3), "ger", 0)), collect_notices()
    assert np.array_equal(decoded(content, track=2), chirps(3))
    assert not notices
    assert np.array_equal(decoded(content), TONE)
    assert notices[0].message.startswith("left out audio track 2 (ger): track 1 (eng) was heard")
    with pytest.raises(ServeError, match="`track` is 3, and it has 2"):
        decoded(content, track=3)


def test_a_span():
    assert len(decoded(recording(chirps(10)), start=4, end=6)) / RATE == pytest.approx(2, abs=0.3)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"audio_max_duration": 2}, "--audio-max-duration"),
        ({"media_memory": 50_000}, "--media-memory"),
    ],
)
def test_limits(settings, cause):
    with pytest.raises(ServeError, match=cause):
        decoded(recording(TONE), **settings)


def test_cancelling_in_mid_decode_gives_all_back():
    async def scenario():
        loader = MediaLoader(Settings(), allowlist=None)
        job, source = loader.job(), Source("file", io.BytesIO(recording(chirps(600))), "audio")
        loading = asyncio.create_task(loader.load(job, [source], Settings()))
        while not loader.budget.reserved:  # noqa: ASYNC110
            await asyncio.sleep(0)
        loading.cancel()
        await asyncio.wait([loading])
        job.close()
        await loader.close()
        return loading.cancelled(), loader.budget.reserved

    assert asyncio.run(scenario()) == (True, 0)


@given(
    form=st.sampled_from([("audio/pcm", 16000), ("audio/pcm", 44100), ("audio/pcmu", 8000)]),
    cuts=st.lists(st.integers(0, 6400), max_size=8),
)
def test_how_live_bytes_are_cut_changes_no_sample(form, cuts):
    def heard(pieces):
        decoder = LiveAudioDecoder(*form)
        return b"".join(decoder.convert(piece.tobytes()) for piece in pieces) + decoder.flush()

    data = chirps(0.2).view(np.uint8)
    assert heard(np.split(data, sorted(cuts))) == heard([data]) != b""
