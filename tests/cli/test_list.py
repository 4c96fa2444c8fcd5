"""`list`, `show`, and the completion that offers their names."""

import os
import subprocess
from pathlib import Path

from tests.support.hub import MODEL, assert_fails, cached, write
from tests.support.server import COMMAND, environment

ODD = "[red]a&<b> 日本\x1b[2J"


def test_the_table_tells_size_quantization_modalities_and_context(user, models):
    lines = user("ls", "--models-dir", models).stdout.splitlines()
    rows = {line.split()[0]: line.split()[1:] for line in lines}
    size = (models / "llama-4bit" / "model.safetensors").stat().st_size
    assert rows["llama-4bit"][:6] == ["chat", f"{size / 1024:.0f}", "KB", "4bit", "text", "500000"]
    assert "text,image,video" in rows["gemma3-vl"]


def test_json_agrees_with_the_server(user, models, server):
    served, listed = server.models(), user.json("list", "--models-dir", models)
    assert [model["id"] for model in listed] == list(served)
    for model in listed:
        for name in ("task", "size_bytes", "precision", "aliases", "created"):
            assert model[name] == served[model["id"]][name]


def test_with_no_folder_named_the_hub_cache_and_lm_studio_are_listed(user):
    assert user("list").stderr.startswith("No models yet")
    cached(user.cache, "org/pulled")
    studio = user.home / ".lmstudio" / "models"
    write(studio / "pub" / ODD)
    write(studio / "pub" / "quants", {"q4.gguf": b""})
    result = user("list")
    assert "org/pulled" in result.stdout and "pub/[red]a&<b> 日本\\x1b[2J " in result.stdout
    assert "1 unfinished or in GGUF" in result.stderr
    assert [model["id"] for model in user.json("list", "RED")] == [f"pub/{ODD}"]
    assert_fails(user("run", "pub/quants", "Hi"), "GGUF", "mlx-community")


def test_show_says_whether_a_model_fits(user):
    write(user.home / ".lmstudio" / "models" / "pub" / "name", MODEL)
    shown = user.json("show", "PUB/name")
    assert (shown["family"], shown["usable_context_length"]) == ("llama", 77)
    assert "does not fit in 1 MB" in user("show", "pub/name", "--memory-limit", "1MB").stdout
    assert_fails(user("show", "nam"), "did you mean pub/name")


def test_bash_completes_commands_flags_and_the_names_of_models(user):
    for name in ("my model", "my$(touch ran)", "other", "sql:v2"):
        write(user.home / "models" / name)
    script = user("completion", "bash").stdout
    for line in ("pu", "service re", "list --js", "rm my", "serve -m ot", "run sql:v"):
        words = line.replace(":", " : ")
        script += f"""
            COMP_LINE="mlxserve {line}"
            COMP_WORDS=(mlxserve {words}); COMP_CWORD={len(words.split())}
            _mlxserve_with_colons; echo "${{COMPREPLY[*]}}"
        """
    path = f"{Path(COMMAND).parent}:{os.environ['PATH']}"
    env = environment(**user.variables, PATH=path, MLXSERVE_MODELS_DIR=user.home / "models")
    done = subprocess.run(
        ["bash"], input=script, env=env, cwd=user.home, capture_output=True, text=True
    )
    expected = ["pull", "restart", "--json", r"my\ model my\$\(touch\ ran\)", "other", "v2"]
    assert done.stdout.splitlines() == expected
    assert not (user.home / "ran").exists()
