"""The chat, in a pseudo-terminal. Loading a model is slow, so each test is a long conversation."""

import json
import re

import mlx.core as mx
import pexpect
import psutil

from tests.support import checkpoints, families, media, speech
from tests.support.hub import write

UP, LEFT, ALT_ENTER = "\x1b[A", "\x1b[D", "\x1b\r"
# The editor turns bracketed paste on when it starts to read, and off when it has a line.
READING, READ = "\x1b[?2004h", "\x1b[?2004l"
ANSWER = "Hi \x1b[2J[red]there"


class Chat:
    """Drives a chat. Calling it enters a line, and returns what is printed in response."""

    def __init__(self, terminal, folder):
        self.terminal, self.folder = terminal, folder
        self.opening = self.printed()

    def printed(self):
        self.terminal.expect_exact(READING)
        # A slow answer has a line of progress, which is erased.
        kept = re.sub(r"\r\x1b\[K[^\r\n]*(?=\r\x1b\[K)", "", self.terminal.before)
        return re.sub(r"\x1b\[[\d;?]*[a-zA-Z]|\r", "", kept)

    def enter(self, keys):
        self.terminal.send(keys + "\r")
        self.terminal.expect_exact(READ)

    def __call__(self, keys):
        self.enter(keys)
        return self.printed()

    def messages(self):
        file = self.folder / f"saved {len(list(self.folder.glob('saved*')))}.json"
        assert "Saved" in self(f"/save {file}")
        return json.loads(file.read_text())["messages"]

    def questions(self):
        return [message["content"] for message in self.messages() if message["role"] == "user"]

    def leave(self, keys):
        workers = psutil.Process(self.terminal.pid).children()
        self.terminal.send(keys)
        self.terminal.expect(pexpect.EOF)
        assert self.terminal.wait() == 0
        assert workers and not any(worker.is_running() for worker in workers)


def prompt_tokens(printed):
    return int(re.search(r"(\d+) prompt tokens", printed)[1])


def test_a_conversation_with_editing_history_and_commands(user, tmp_path):
    families.build(tmp_path / "talker", "qwen3", f"<think>\nHm.\n</think>\n\n{ANSWER}")
    history = write(tmp_path / "cache", {"chat-history": b"+from last time\n"}) / "chat-history"
    flags = ["--system", "Be brief", "--context-length", 400, "--cache-dir", history.parent]
    with user.terminal("run", tmp_path / "talker", *flags, "--temp", 0) as terminal:
        chat = Chat(terminal, tmp_path)
        terminal.expect_exact(">>>")
        first = chat(UP)
        assert "Hm.\nHi \\x1b[2J[red]there\n" in first
        assert prompt_tokens(chat(f"日本 c{LEFT}b")) > prompt_tokens(first) + len(ANSWER)
        chat(f"one{ALT_ENTER}two")
        assert chat.questions() == ["from last time", "日本 bc", "one\ntwo"]
        assert "Took back" in chat("/undo")
        assert "there" in chat("/retry")
        system, *_, reply = kept = chat.messages()
        assert (system["content"], len(kept)) == ("Be brief", 5)
        assert (reply["content"], reply["reasoning_content"].strip()) == (ANSWER, "Hm.")

        assert "prompt is too long" in chat("x" * 400)
        assert chat.messages() == kept
        assert "The context is full" in chat("y" * 300)
        assert len(chat.questions()) == 3

        chat("/clear")
        chat('"""\r/clear\r\ris text\r"""')
        chat("\x1b[200~  pasted\r\nlines\x1b[201~")
        chat("/etc/hosts is what?")
        assert chat.questions() == ["/clear\n\nis text", "  pasted\nlines", "/etc/hosts is what?"]
        assert "Loaded 4" in chat(f"/load '{tmp_path}/saved 1.json'")

        for line, cause in [
            ("/claer", "did you mean /clear?"),
            ("/set temp 900", "temperature: Expected"),
            ("/set think 3", "think: Expected"),
            ("/set colour red", "top_p"),
            ("/image", "name a file"),
            (f"/image {history}", "takes no pictures"),
            (f"/load {history}", "is not a conversation"),
            (f"/save {history}", "exists"),
        ]:
            assert re.search(f"Error: .*{re.escape(cause)}", chat(line))
        assert chat.messages() == kept
        chat("/set max_tokens 1")
        assert "cut off" in (thinking := chat("Hello"))
        chat("/set think off")
        # The template then writes an empty reasoning block into the prompt.
        assert prompt_tokens(chat("/retry")) > prompt_tokens(thinking)
        assert "/video FILE" in chat("/help")
        chat.leave("/bye\r")
    assert "+日本 bc\n" in history.read_text()
    user("cache", "clear", "--cache-dir", history.parent)
    assert not history.exists()


def test_ctrl_c_stops_the_answer_and_not_the_program(user, models, tmp_path):
    # This model never samples an end token, so its answer outlasts any test.
    model = checkpoints.copy(models / "llama", tmp_path / "endless")
    weights = mx.load(str(models / "llama" / "model.safetensors"))
    weights["lm_head.weight"] *= 0
    mx.save_safetensors(str(model / "model.safetensors"), weights)
    with user.terminal("run", model, "--temp", 0, MLXSERVE_CACHE_DIR=tmp_path / "new") as terminal:
        chat = Chat(terminal, tmp_path)
        workers = psutil.Process(terminal.pid).children()
        chat.enter("Go on")
        terminal.expect_exact(r"\x00\x00")
        terminal.sendintr()
        assert "Stopped" in chat.printed()
        terminal.send("never sent\x03")
        chat.printed()
        chat("/set max_tokens 2")
        assert "2 generated" in chat("Again")
        asked, partial, again, _ = (message["content"] for message in chat.messages())
        assert (asked, partial[:2], again) == ("Go on", "\0\0", "Again")
        assert psutil.Process(terminal.pid).children() == workers
        chat.leave("\x04")
    assert (tmp_path / "new" / "chat-history").stat().st_mode & 0o777 == 0o600


def test_the_conversation_goes_on_with_another_model(user, tmp_path):
    for name in ("first", "second"):
        families.build(tmp_path / "models" / name, "qwen3", f"I am the {name}.")
    settings = tmp_path / "config.toml"
    settings.write_text('models_dir = "models"\n[presets.curt]\nmodel = "first"\nstop = " the"')
    flags = "--config", settings, "--temp", 0, "--no-history", "--no-server"
    with user.terminal("run", "first", *flags) as terminal:
        chat, process = Chat(terminal, tmp_path), psutil.Process(terminal.pid)
        assert "I am the first." in chat("One")
        workers = process.children()
        assert "* first\n  second\n  curt\n" in chat("/model")
        assert "did you mean second?" in chat("/model secnd")
        chat("/model curt")
        assert "I am\n" in chat("Two")
        assert process.children() == workers
        assert "Now answering: second" in chat("/model second")
        assert not any(worker.is_running() for worker in workers)
        assert "I am the second." in chat("Three")
        assert chat.questions() == ["One", "Two", "Three"]
        chat.leave("/bye\r")


def test_pictures_clips_and_sound(user, models, tmp_path):
    files = {
        "Tom's shot\u202fPM.png": media.encoded(media.noise(0)),
        "a clip.mp4": media.clip([media.noise(1), media.noise(2)]),
        "a sound.wav": speech.recording(speech.chirps(1)),
        "broken.png": b"not a picture",
    }
    picture, clip, sound, broken = (write(tmp_path, files) / name for name in files)
    dropped = re.sub("([ '])", r"\\\1", str(picture))
    flags = ["-n", 1, "--temp", 0, "--no-history", "--cache-dir", tmp_path, "--image", picture]
    with user.terminal("run", "-m", models / "gemma4-vl", *flags) as terminal:
        chat = Chat(terminal, tmp_path)
        assert "Attached" in chat.opening
        assert "Dropped" in chat("/undo")
        assert f"Error: {broken}: it is damaged" in chat(f"/image {broken}")
        assert "Error: there is no file absent.png" in chat("/image absent.png")
        plain = prompt_tokens(chat("What's this?"))
        chat("/clear")
        assert prompt_tokens(chat(f"{dropped} What's this?")) > plain
        chat(f"/image {dropped} ")
        picture.unlink()
        assert "Attached" in chat(f"/video {clip}")
        assert "clip 1: 2 frames" in chat(f"/audio '{sound}' And these?")
        assert f"Attached {sound}" in chat(f'Is "{sound}" loud?')
        kinds = [
            [part.get("text", part["type"]) for part in question] for question in chat.questions()
        ]
        assert kinds == [
            ["image_url", "What's this?"],
            ["image_url", "video_url", "audio_url", "And these?"],
            ["audio_url", f'Is "{sound}" loud?'],
        ]
        chat.leave("\x04")
    assert not (tmp_path / "chat-history").exists()
