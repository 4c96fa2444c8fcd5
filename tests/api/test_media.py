"""Images and videos through the real server."""

import json
import re
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from PIL import Image

from tests.support import checkpoints, reference, vision
from tests.support.media import asking, clip, encoded, noise, picture, video
from tests.support.server import Server, eventually, mlxserve
from tests.support.web import Site

CAT, DOG = noise(0, 96, 48), noise(1, 48, 64)
VIDEO = clip([noise(seed, 64, 48) for seed in range(20)])
SHORT_VIDEO = clip([noise(seed, 32, 64) for seed in range(8)])
COUNT = "/v1/chat/completions/input_tokens"


def post(server, path, messages, model="qwen3-vl", **options):
    return server.http.post(path, json={"model": model, "messages": messages} | options)


def rendered(server, messages, model="gemma3-vl"):
    response = post(server, "/apply-template", messages, model)
    assert response.status_code == 200, response.text
    return response.json()["prompt"]


def count_tokens(server, messages, model="qwen3-vl"):
    response = post(server, COUNT, messages, model)
    assert response.status_code == 200, response.text
    return response.json()["input_tokens"]


def refusal(server, messages, model="qwen3-vl"):
    response = post(server, "/v1/chat/completions", messages, model, stream=True, max_tokens=1)
    if response.text.count("data: ") > 1:
        # On a slow machine, a keep-alive goes first.
        return json.loads(response.text.rpartition("data: ")[2])["error"]
    assert response.status_code == 400, response.text
    return response.json()["error"]


def budget(server):
    return server.http.get("/props").json()["media"]


def png_that_claims(width, height):
    """Return a small PNG whose header states this size."""
    content = bytearray(encoded(CAT))
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    return bytes(content)


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3-vl"])
def test_pictures_across_turns_agree_with_mlx_vlm(server, models, family):
    messages = asking("First: ", picture(CAT), "What is it?")
    messages += asking("A cat.", role="assistant") + asking(picture(DOG), "And", " this?")
    text = rendered(server, messages, family)
    bytes_only = {str(token): -100 for token in range(256, 266)}
    with server.endless(family):
        reply = server.chat(family, messages, n=2, logprobs=True, logit_bias=bytes_only)
    for choice in reply.choices:
        generated = [(entry.bytes[0], entry.logprob) for entry in choice.logprobs.content]
        tokens = [token for token, _ in generated]
        prompt, expected = vision.logprobs(models / family, text, tokens, [CAT, DOG])
        assert reference.difference(expected, [[pair] for pair in generated]) < reference.TOLERANCE
    assert reply.usage.prompt_tokens == count_tokens(server, messages, family) == len(prompt)
    assert budget(server)["reserved_bytes"] == 0


def test_a_picture_and_a_native_clip_in_one_message(server):
    messages = asking(picture(CAT), video(VIDEO, max_frames=3), picture(DOG), "Well?")
    markers = vision.QWEN_IMAGE + vision.QWEN_VIDEO + vision.QWEN_IMAGE
    assert f"{markers}Well?" in rendered(server, messages, "qwen3-vl")
    assert server.chat("qwen3-vl", messages).usage.prompt_tokens == count_tokens(server, messages)


@pytest.mark.parametrize("mode", ["auto", "frames"])
def test_every_dialect_counts_two_clips_alike(models, tmp_path, mode):
    files = [tmp_path / "a b.mp4", tmp_path / "blob"]
    for file, content in zip(files, (VIDEO, SHORT_VIDEO), strict=True):
        file.write_bytes(content)
    flags = ["--video-max-frames", 4, "--video-mode", mode]
    clips = ["--video", files[0], "--video", files[1]]
    run = mlxserve(
        "run", "-m", models / "qwen3-vl", *clips, "-p", "Why?", "-n", 1, "--json", *flags
    )
    assert "clip 1: 4 frames, at 0:00.0, 0:03.0, 0:06.5, 0:09.5" in run.stderr
    assert "clip 2: 4 frames, at 0:00.0, 0:01.0, 0:02.5, 0:03.5" in run.stderr
    counts = [json.loads(run.stdout)["usage"]["prompt_tokens"]]

    messages = asking(video(files[0].as_uri()), video(SHORT_VIDEO), "Why?")
    for source in (["-m", models / "qwen3-vl"], ["--models-dir", models]):
        with Server(*source, *flags, MLXSERVE_VIDEO_DIR_ALLOWLIST=tmp_path) as server:
            counts += [
                count_tokens(server, messages),
                server.chat("qwen3-vl", messages).usage.prompt_tokens,
            ]
            prompt = rendered(server, messages, "qwen3-vl")
    assert counts == [counts[0]] * 5
    fallback = "\n".join(
        f"Here are 4 frames of a video, taken at {times} seconds.\n{vision.QWEN_IMAGE * 4}"
        for times in ("0.0, 3.0, 6.5, 9.5", "0.0, 1.0, 2.5, 3.5")
    )
    assert f"user\n{fallback if mode == 'frames' else vision.QWEN_VIDEO * 2}Why?<" in prompt


@pytest.mark.parametrize(
    ("options", "times"),
    [
        ({"fps": 0.25}, "0.0, 4.0, 8.0"),
        ({"max_frames": 2}, "0.0, 9.5"),
        ({"start": 8}, "8.0, 8.5, 9.0, 9.5"),
        ({"start": 3, "end": 5, "fps": 1}, "3.0, 4.0"),
        ({"start": 9.5, "end": 99}, "9.5"),
    ],
)
def test_a_part_chooses_its_frames(server, options, times):
    for part in (video(VIDEO, **options), video(VIDEO) | options):
        prompt = rendered(server, asking(part, "Why?"))
        assert f"taken at {times} seconds.\n{'<boi>' * len(times.split())}Why?" in prompt


def test_low_detail_and_the_processors_own_maximum_bound_the_tokens(server, models, tmp_path):
    large = noise(0, 3000, 2000)
    text_only = count_tokens(server, asking(""))
    assert 200 < count_tokens(server, asking(picture(large))) - text_only <= 256 + 2

    folder = checkpoints.copy(models / "qwen3-vl", tmp_path / "keen")
    checkpoints.write_json(folder / "preprocessor_config.json", max_pixels=10**8)
    with Server("--models-dir", folder) as keen:
        tokens = [
            count_tokens(keen, asking(picture(large, detail=detail)), "keen")
            for detail in ("high", "low")
        ]
    assert [count - text_only - 2 for count in tokens] == [153 * 102, 32 * 21]


def test_an_animated_gif_sent_as_a_picture_is_a_clip(server):
    gif = encoded(CAT, "GIF", save_all=True, append_images=[noise(5, *CAT.size)], duration=500)
    assert "2 frames of a video" in rendered(server, asking(picture(gif)))


def test_a_url_may_be_given_bare(server, allowed):
    CAT.save(allowed / "cat #1.jpg", "HEIF")
    bare = {"type": "image_url", "image_url": str(allowed / "cat #1.jpg")}
    assert count_tokens(server, asking(bare)) == count_tokens(server, asking(picture(CAT)))


BAD = {
    "empty": (picture(b""), "is empty"),
    "empty clip": (video(b""), "is empty"),
    "text": (picture(b"hello"), "not a picture"),
    "text clip": (video(b"hello"), "not a video"),
    "still as a clip": (video(encoded(CAT)), "not a video"),
    "cut png": (picture(encoded(noise(0, 500, 500))[:-900]), "truncated"),
    "cut jpeg": (picture(encoded(noise(0, 500, 500), "JPEG")[:-900]), "truncated"),
    "cut clip": (video(VIDEO[:-900]), "truncated"),
    "base64": (picture("data:image/png;base64,!!!!"), "not valid base64"),
    "no base64": (picture("data:image/svg+xml,<svg/>"), "base64,DATA"),
    "pixels": (picture(png_that_claims(20_000, 20_000)), "20000 x 20000 pixels"),
    "sliver": (picture(Image.new("RGB", (900, 1))), "aspect ratio"),
    "scheme": (picture("ftp://127.0.0.1/cat"), "expected a data URI"),
    "number": ({"type": "image_url", "image_url": {"url": 5}}, "expected a data URI"),
    "no url": ({"type": "video_url"}, "required"),
    "file": (picture(__file__), "--video-dir-allowlist"),
    "late": (video(VIDEO, start=60), "ends at 10.00 s"),
    "backwards": (video(VIDEO, start=2, end=1), "after `start`"),
    "frames": (video(VIDEO, max_frames=257), "<= 256"),
    "rate": (video(VIDEO, fps=0), "> 0"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_media_gets_a_400_that_names_the_part_and_the_cause(server, name):
    part, cause = BAD[name]
    error = refusal(server, asking(picture(CAT), "and", part))
    assert error["message"].startswith("`messages[0].content[2]")
    assert cause in error["message"]
    assert budget(server)["reserved_bytes"] == 0


def test_a_recording_has_no_video_track(server):
    header = struct.pack(">I4s4sI", 16, b"ftyp", b"M4A ", 0) + struct.pack(">I4s", 8, b"moov")
    assert "no video track" in refusal(server, asking(video(header)))["message"]


def test_a_typed_marker_never_takes_a_pictures_place(server):
    for typed in (vision.QWEN_IMAGE, "<|image_pad|>"):
        counts = [
            server.chat("qwen3-vl", asking(text, picture(CAT))).usage.prompt_tokens
            for text in (typed, "x" * len(typed))
        ]
        assert counts[0] == counts[1]
        assert typed + vision.QWEN_IMAGE in rendered(
            server, asking(typed, picture(CAT)), "qwen3-vl"
        )


def test_media_that_cannot_be_thinned_to_the_context_gets_both_counts_and_the_remedy(models):
    with Server("--models-dir", models, "--context-length", 100) as server:
        error = refusal(server, asking(video(VIDEO), *[picture(CAT)] * 16), "gemma3-vl")
    assert re.search(r"\d+ tokens.* is 100 tokens.*`max_frames`", error["message"])


def test_a_private_url_is_refused_and_a_text_model_fetches_and_loads_nothing(server, models):
    with Site({"/cat": encoded(CAT)}) as site:
        messages = asking(picture(f"{site.url}/cat"))
        assert "--allow-private-urls" in refusal(server, messages)["message"]
        with Server("--models-dir", models, "--allow-private-urls") as open_server:
            assert "llama takes no pictures" in refusal(open_server, messages, "llama")["message"]
            assert site.seen == []
            assert count_tokens(open_server, messages) == count_tokens(server, asking(picture(CAT)))
            assert set(open_server.states().values()) == {"unloaded"}
        assert len(site.seen) == 1


class TestTheBudget:
    """Requests under a --media-memory of 1 MB."""

    @pytest.fixture(scope="class")
    @staticmethod
    def tight(models):
        flags = ["--media-memory", "1MB", "--allow-private-urls"]
        with Server("-m", models / "gemma3-vl", *flags) as server:
            yield server

    def test_what_can_never_fit_is_refused(self, tight):
        assert "--media-memory" in refusal(tight, asking(picture(noise(0, 300, 300))))["message"]

    def test_requests_that_do_not_fit_together_take_turns(self, tight):
        def ask(seed):
            padded = encoded(noise(seed, 120, 120)) + bytes(250_000)
            return tight.chat("any", asking(picture(padded))).choices

        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(ask, range(16)))
        assert (budget(tight)["reserved_bytes"], budget(tight)["waiting"]) == (0, 0)

    def test_a_client_that_leaves_frees_it_and_counts_as_499(self, tight):
        def stalling(handler):
            handler.reply(200, b"x", content_length=1_000_000)
            site.closing.wait()

        def leaving(part):
            return tight.leaving("/v1/chat/completions", messages=asking(part))

        with Site({"/slow": stalling}) as site:
            with leaving(video(f"{site.url}/slow")):
                eventually(lambda: budget(tight)["reserved_bytes"])
                with leaving(picture(noise(0, 120, 120))):
                    eventually(lambda: budget(tight)["waiting"])
                    assert tight.chat("any").choices, "text does not wait for media"
                eventually(lambda: not budget(tight)["waiting"])
            eventually(lambda: not budget(tight)["reserved_bytes"])
        assert 'completions",status="499"} 2.0' in tight.http.get("/metrics").text
        assert tight.log.count("499 POST /v1/chat/completions") == 2


@pytest.mark.parametrize("mode", ["-m", "--models-dir"])
def test_doubtful_allowlist_folders_are_warned_of(models, tmp_path, mode):
    tmp_path.chmod(0o777)
    folders = ["--video-dir-allowlist", tmp_path, "--video-dir-allowlist", tmp_path / "later"]
    with Server(mode, models / "llama", *folders) as server:
        assert f"other users can write to {tmp_path}" in server.log
        assert re.search("later' is not a folder.*restart", server.log)


def test_pyav_and_opencv_never_share_a_process(server):
    if not hasattr(psutil.Process, "memory_maps"):
        pytest.skip("psutil cannot list a process's libraries here")

    def packages(pid):
        paths = [region.path for region in psutil.Process(pid).memory_maps()]
        return {name for name in ("av", "cv2") if any(f"/{name}/" in path for path in paths)}

    server.chat("qwen3-vl", asking(video(VIDEO), picture(CAT)))
    assert packages(server.process.pid) == {"av"}
    assert "av" not in packages(server.worker("qwen3-vl")["pid"])


def test_run_keeps_the_order_typed_and_reads_any_file_url_or_pipe(server, models, tmp_path):
    CAT.save(tmp_path / "cat.png")
    (tmp_path / "film").write_bytes(SHORT_VIDEO)
    with Site({"/dog": encoded(DOG)}) as site:
        media = ["--image", tmp_path / "cat.png", "--video", tmp_path / "film"]
        flags = [*media, "--image", f"{site.url}/dog", "--temp", 0, "-n", 12, "--json"]
        run = mlxserve("run", "-m", models / "gemma3-vl", *flags, stdin="Well?")
    messages = asking(picture(CAT), video(SHORT_VIDEO), picture(DOG), "Well?")
    served = server.chat("gemma3-vl", messages, temperature=0, max_tokens=12)
    printed = json.loads(run.stdout)
    assert printed["choices"][0]["message"]["content"] == served.choices[0].message.content
    assert printed["usage"]["prompt_tokens"] == served.usage.prompt_tokens

    piped = mlxserve(
        "run", "-m", models / "gemma3-vl", "--image", "/dev/stdin", "-p", "?", stdin="x"
    )
    assert piped.stderr.startswith("mlxserve: --image /dev/stdin: it is damaged, or not a picture")
