"""Sampling a video's frames."""

import io
import itertools
import socket

import av
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mlxserve.media import video
from mlxserve.media.pixels import Bounds
from mlxserve.media.pool import Cancelled, CancelToken
from mlxserve.media.timeline import Sampling, sample_times
from mlxserve.protocol.errors import ServeError
from tests.support.media import BLUE, RED, WHITE, clip, encoded, noise, with_sound


def ramp(count):
    """Return grey frames, each six times as bright as its index."""
    return [Image.new("RGB", (64, 64), (6 * index,) * 3) for index in range(count)]


def frames(content, fps=2, max_frames=16, token=None, **span):
    """Return a video's sampled frames, by time."""
    file = io.BytesIO(content)
    plan = video.plan(file, Sampling(False, max_frames, fps, **span), Bounds(2**22), CancelToken())
    return {
        round(time, 2): Image.frombytes("RGB", (pixels.width, pixels.height), pixels.rgb)
        for time, pixels in video.decode(file, plan, token or CancelToken()).frames.items()
    }


def numbers(sampled):
    """Return the index in the ramp of each sampled frame."""
    return {time: round(image.getpixel((5, 5))[0] / 6) for time, image in sampled.items()}


class CountingToken(CancelToken):
    """Counts its checks, of which there is one a packet, and can cancel itself at one of them."""

    def __init__(self, cancel_at=None):
        super().__init__()
        self.checks, self._cancel_at = 0, cancel_at

    def check(self):
        self.checks += 1
        if self.checks == self._cancel_at:
            self.cancel()
        super().check()


@pytest.mark.parametrize(
    ("format", "codec", "muxer"),
    [
        ("mp4", "libx264", {}),
        ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("mp4", "libsvtav1", {}),
        ("mov", "libx265", {}),
        ("matroska", "libx264", {}),
        ("matroska", "libx265", {}),
        ("webm", "libvpx-vp9", {}),
        ("webm", "libsvtav1", {}),
        # As a browser records it: no duration, and no index.
        ("webm", "libvpx-vp9", {"live": "1"}),
        ("mpegts", "libx264", {}),
        ("avi", "libvpx-vp9", {}),
        ("avi", "libx264", {}),
        ("mpegts", "libx265", {}),
    ],
)
def test_each_container_and_codec_gives_the_frames_of_the_right_times(format, codec, muxer):
    content = clip(ramp(40), 10, codec, format, **muxer)
    assert numbers(frames(content)) == {index / 2: 5 * index for index in range(8)}
    assert numbers(frames(content, max_frames=3)) == {0: 0, 2: 20, 3.5: 35}
    assert numbers(frames(content, fps=5, start=2.4, end=3)) == {2.4: 24, 2.6: 26, 2.8: 28}


def test_a_gif_with_transparency_and_frames_that_linger():
    clear = Image.new("RGBA", (32, 32), (0, 0, 0, 0))
    clear.putpixel((0, 0), (*RED, 255))
    options = {"append_images": [Image.new("RGBA", (32, 32), BLUE)], "duration": [1500, 1000]}
    sampled = frames(encoded(clear, "GIF", save_all=True, **options))
    assert {time: image.getpixel((9, 9)) for time, image in sampled.items()} == {
        0: WHITE,
        1.5: BLUE,
    }


@pytest.mark.parametrize(("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9")])
def test_a_varying_frame_rate_is_sampled_by_timestamp(format, codec):
    times = [0, 0.1, 0.2, 0.3, 0.4, 0.45, 2.2, 2.9, 3.0, 3.1]
    sampled = numbers(frames(clip(ramp(10), 10, codec, format, times=times)))
    assert sampled == {0: 0, 0.45: 5, 2.2: 6, 3.0: 8}


@pytest.mark.parametrize(("degrees", "corner"), [(90, (0, -1)), (180, (-1, -1)), (-90, (-1, 0))])
def test_rotation(degrees, corner):
    stored = Image.new("RGB", (64, 32), BLUE)
    stored.paste(RED, (0, 0, 8, 8))
    content = clip([stored] * 2, setup=lambda _, stream: stream.set_display_rotation(degrees))
    for shown in frames(content).values():
        assert shown.size == ((64, 32) if degrees == 180 else (32, 64))
        assert shown.getpixel(corner) == RED


def test_frames_are_scaled_as_they_come_and_shrink_when_there_are_many():
    content = clip([Image.new("RGB", (1920, 1080), RED)] * 2, 1, "libx264", times=[0, 200])
    file = io.BytesIO(content)

    def size(max_frames):
        plan = video.plan(file, Sampling(False, max_frames), Bounds(2**22), CancelToken())
        return plan.frame_size(plan.max_frames)

    assert (size(16), size(256)) == ((965, 543), (482, 271))
    assert frames(content)[0].getpixel((0, 0)) == pytest.approx(RED, abs=4)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_sound_that_outlasts_the_picture(format):
    content = clip(ramp(20), 10, "libx264", format, setup=with_sound(9))
    assert list(numbers(frames(content, max_frames=4)).values()) == [0, 5, 10, 15]


def test_a_track_with_no_decoder_is_skipped():
    content = clip(ramp(20), 10, "libx264", "matroska", setup=with_sound(2))
    assert len(frames(content.replace(b"A_AAC", b"A_XYZ"))) == 4
    with pytest.raises(ServeError, match="no decoder"):
        frames(content.replace(b"V_MPEG4/ISO/AVC", b"V_MPEG4/ISO/XYZ"))


def test_it_seeks_and_never_decodes_a_frame_twice():
    long = [noise(0, 16, 16)] * 3000
    # Listing the packets takes a check for each, and decodes none.
    token = CountingToken()
    assert len(frames(clip(long, 10, "libx264"), token=token)) == 16
    assert token.checks - len(long) < 300

    def one_key_frame(_, stream):
        stream.codec_context.options = {"g": "9999"}

    token = CountingToken()
    assert len(frames(clip(long, 10, "libx264", setup=one_key_frame), token=token)) == 16
    assert token.checks - len(long) <= 3001


def test_cancellation_stops_between_frames():
    token = CountingToken(cancel_at=5)
    with pytest.raises(Cancelled):
        frames(clip(ramp(40), 10), token=token)
    assert token.checks == 5


@pytest.mark.parametrize(
    ("format", "codec", "muxer"),
    [
        ("mp4", "libx264", {}),
        ("mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}),
        ("matroska", "libx264", {}),
        ("webm", "libvpx-vp9", {}),
    ],
)
@pytest.mark.parametrize("share", [0.3, 0.6])
def test_a_truncated_clip_is_refused(format, codec, muxer, share):
    content = clip([noise(seed, 64, 64) for seed in range(40)], 10, codec, format, **muxer)
    with pytest.raises(ServeError, match="truncated"):
        frames(content[: int(len(content) * share)])


def test_a_web_video_with_sound_whole_and_cut_short():
    images = [noise(seed, 960, 540) for seed in range(51)]
    fragmented = {"movflags": "frag_keyframe+empty_moov"}
    content = clip(images, 10, "libx264", setup=with_sound(5), **fragmented)
    assert [image.size for image in frames(content).values()] == [(960, 540)] * 11
    with pytest.raises(ServeError, match="truncated"):
        frames(content[: len(content) // 2])


def test_a_playlist_opens_nothing(tmp_path, monkeypatch):
    (tmp_path / "private.ts").write_bytes(clip(ramp(10), 10, "libx264", "mpegts"))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/private.ts"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        concat = "ffconcat version 1.0\nfile private.ts\n"
        with av.open(io.BytesIO(concat.encode())) as unguarded:
            assert unguarded.streams.video
        for playlist in (concat, hls.format(url), hls.format(tmp_path / "private.ts")):
            with pytest.raises(ServeError, match="not a video"):
                frames(playlist.encode())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@given(st.floats(0.01, 4000), st.sampled_from([0.2, 1, 2, 30]), st.integers(2, 40))
def test_thinning_is_even_and_keeps_the_ends(duration, fps, max_frames):
    every, kept = sample_times(duration, fps, 10**6), sample_times(duration, fps, max_frames)
    assert every[0] == 0
    assert duration - 1.001 / fps <= every[-1] < duration
    assert len(kept) == min(len(every), max_frames)
    assert (kept[0], kept[-1]) == (every[0], every[-1])
    gaps = [round((later - earlier) * fps) for earlier, later in itertools.pairwise(kept)]
    assert not gaps or 1 <= min(gaps) >= max(gaps) - 1
