"""`mlxserve search`, and what the commands offer for an Ollama name or a GGUF repository."""

import pexpect
import pytest

from tests.support.hub import Hub, User, assert_fails, cached, changed, write
from tests.support.server import eventually

BEST, OTHER = "mlx-community/Qwen3-8B-4bit", "mlx-community/Qwen3-8B-8bit"
TUNED = changed({"chat_template.jinja": b"{{ messages }}"})


@pytest.fixture
def hub():
    with Hub() as hub:
        hub.publish(OTHER, 2000, gigabytes=8)
        hub.publish(BEST, 1000, gigabytes=4, files=TUNED)
        config = b'{"model_type": "odd", "dtype": "\\u001b[2J\\n"}'
        hub.publish("org/Qwen3-8B-mlx", 5, files=changed({"config.json": config}))
        yield hub


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, HF_ENDPOINT=hub.url, MLXSERVE_MEMORY_LIMIT="6GB")


def test_search_lists_size_task_and_fit(user):
    cached(user.cache, BEST)
    _, large, fitting, odd = user("search", "8b", "qwen3").stdout.splitlines()
    assert large.split()[:8] == [OTHER, "chat", "8.0", "GB", "-", "2,000", "too", "large"]
    assert fitting.startswith(BEST) and fitting.split()[6:9] == ["fits,", "on", "disk"]
    assert "cannot run" in odd and r"\x1b[2J\n" in odd
    (found,) = user.json("search", "qwen3:8b", "--limit", 1)
    assert (found["id"], found["size_bytes"], found["fits"]) == (BEST, 4 * 2**30, True)
    assert_fails(user("search", "qwen3", "-n", 0), "--limit must be from 1 to 50")


@pytest.mark.parametrize(
    "words",
    ["pull hf.co/org/Qwen3-8B-GGUF:Q4_K_M", "run org/Qwen3-8B Hi", "serve --port 0 -m qwen3"],
)
def test_with_no_terminal_the_error_lists_the_offers(hub, user, words):
    hub.repositories["org/Qwen3-8B"] = {"q4.gguf": b""}
    result = user(*words.split())
    assert_fails(result, f"{BEST} (4.0 GB, chat, fits); {OTHER} (8.0 GB, chat, too large)")
    assert "Qwen3-8B-mlx" not in result.stderr
    assert not list(user.cache.glob("*"))


def test_a_terminal_is_asked_first(user):
    with user.terminal("pull", "qwen3:8b") as terminal:
        terminal.expect_exact(f"1. {BEST}")
        terminal.expect_exact("Download which?")
        terminal.sendline("")
        terminal.expect_exact("nothing was downloaded")
    assert not list(user.cache.glob("*"))
    with user.terminal("pull", "qwen3:8b") as terminal:
        for answer in "3", "2":
            terminal.expect_exact("Download which?")
            terminal.sendline(answer)
        terminal.expect_exact(f"Pulled {OTHER}")
        terminal.expect(pexpect.EOF)


def test_what_is_here_wins_and_the_hub_is_not_searched(hub, user):
    folder = write(user.home / "models" / "llama3.2").parent
    assert_fails(user("pull", "llama3.2:latest", "--models-dir", folder), "already here")
    assert not hub.asked
    result = user("pull", "gemma3:4b", MLXSERVE_ALIAS=f"gemma3:4b={BEST}")
    assert f"Pulled {BEST}" in result.stderr
    settings = user.home / "config.toml"
    settings.write_text(f'[presets."phi4:14b"]\nmodel = "{BEST}"\n')
    assert f"{BEST} is up to date" in user("pull", "phi4:14b", "--config", settings).stderr
    # A base model's name may have all of the same terms.
    cached(user.cache, "org/Qwen3-8B")
    result = user("run", "qwen3:8b", "Hi")
    assert f"Using {BEST} for qwen3:8b" in result.stderr
    assert not [request for request in hub.asked if "search" in request]


def test_offline_a_mistyped_name_still_gets_its_advice(user):
    cached(user.cache, "org/talker")
    result = user("run", "tolker", "Hi", HF_HUB_OFFLINE=1)
    assert_fails(result, "did you mean org/talker? No MLX", "HF_HUB_OFFLINE is set")


def test_ctrl_c_leaves_no_scratch_folder(hub, user):
    hub.stalls["config.json"] = 1
    hub.tagged = {BEST: 1}
    with user.terminal("search", "qwen3", TMPDIR=user.home) as terminal:
        eventually(lambda: not hub.stalls)
        terminal.sendintr()
        assert terminal.wait() == 130
    assert not list(user.home.glob("mlxserve-search-*"))
