"""`mlxserve launch`, with fake agents that call the server as configured and print the result."""

import json
import os
import sys

import httpx
import pytest

from tests.support.server import mlxserve

AGENT = """#!{python}
import json, os, signal, sys, time, tomllib, httpx
words = sys.argv[1:]
codex = tomllib.loads("\\n".join(word for flag, word in zip(words, words[1:]) if flag == "-c"))
provider = codex.get("model_providers", dict()).get("mlxserve")
url = provider["base_url"] if provider else os.environ["ANTHROPIC_BASE_URL"] + "/v1"
os.kill(os.getppid(), signal.SIGINT)
body = dict(messages=[dict(role="user", content="Hello")], max_tokens=1)
status = httpx.post(url + "/messages", json=body, trust_env=False, timeout=100).status_code
context = codex.get("model_context_window") or int(os.environ["CLAUDE_CODE_MAX_CONTEXT_TOKENS"])
model = codex.get("model") or os.environ["ANTHROPIC_DEFAULT_HAIKU_MODEL"]
print(json.dumps([url, status, context, model, words[-2:]]))
sys.exit(7)
"""


@pytest.mark.parametrize("agent", ["claude", "codex"])
def test_an_agent_gets_a_server_that_lasts_as_long_as_it_does(models, tmp_path, agent):
    (tmp_path / agent).write_text(AGENT.format(python=sys.executable))
    (tmp_path / agent).chmod(0o755)
    (home := tmp_path / "home").mkdir()
    flags = ["-m", models / "llama", "--context-length", 999, "--", "-m", "its own"]
    done = mlxserve("launch", agent, *flags, PATH=f"{tmp_path}:{os.environ['PATH']}", HOME=home)
    url, *seen = json.loads(done.stdout)
    assert (done.returncode, seen) == (7, [200, 999, "llama", ["-m", "its own"]])
    assert not {".claude", ".claude.json", ".codex"} & {file.name for file in home.iterdir()}
    with pytest.raises(httpx.ConnectError):
        httpx.get(url, trust_env=False)


def test_an_agent_that_is_not_installed_is_named(models, tmp_path):
    done = mlxserve("launch", "codex", "-m", models / "llama", PATH=tmp_path)
    assert done.returncode == 1 and "npm install -g @openai/codex" in done.stderr
