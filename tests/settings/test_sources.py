"""Settings from flags, environment variables and the settings file."""

import os

import pytest

from mlxserve.cli.parser import build_parser
from mlxserve.protocol.errors import ServeError
from mlxserve.settings.declared import OPTIONS, Settings, flag_name, variable_name
from mlxserve.settings.sources import load_config
from mlxserve.settings.types import SWITCH

# A value for each setting as it is written, and as it is parsed.
EXAMPLES = {
    "model": ("org/name", "org/name"),
    "models_dir": ("/models", ("/models",)),
    "alias": ("claude-* = org/name", (("claude-*", "org/name"),)),
    "response_store_size": ("1MB", 2**20),
    "chat_template": ("/chatml.jinja", "/chatml.jinja"),
    "tool_format": ("GLM", "glm"),
    "cache_dir": ("/cache", "/cache"),
    "disk_cache_size": ("1GB", 2**30),
    "speculation": ("false", False),
    "optimizations": ("false", False),
    "draft_model": ("small", "small"),
    "adapter": ("/tuned", ("/tuned",)),
    "task": ("Embedding", "embedding"),
    "pooling": ("CLS", "cls"),
    "truncate_inputs": ("yes", True),
    "kv_bits": ("4", 4),
    "api_key": ("a:b", "a:b"),
    "named_keys": ("no", False),
    "allow_management": ("yes", True),
    "isolate_clients": ("no", False),
    "cors_origin": ("chrome-extension://*", ("chrome-extension://*",)),
    "allowed_host": ("*.example", ("*.example",)),
    "drain_timeout": ("0", 0),
    "client_timeout": ("5s", 5),
    "max_json_values": ("5000", 5000),
    "max_body_size": ("1MB", 2**20),
    "max_schema_size": ("1KB", 2**10),
    **{f"max_{name}": ("9", 9) for name in ("requests", "sockets", "json_depth", "messages")},
    **{f"max_{name}": ("9", 9) for name in ("media_parts", "choices", "stop_strings", "inputs")},
    "pin": ("on", True),
    "preload": ("on", True),
    "idle_timeout": ("1h", 3600),
    "top_k": ("20", 20),
    "max_tokens": ("20", 20),
    "system_prompt": ("Be brief, please", "Be brief, please"),
    "thinking": ("off", False),
    "reasoning_effort": ("Low", "low"),
    "chat_template_kwargs": ('{"a": [1, true]}', {"a": [1, True]}),
    "stop": ('["a, b", "\\n"]', ["a, b", "\n"]),
    "seed": ("-42", -42),
    "repeat_last_n": ("-1", -1),
    "example_messages": ('[{"role": "user", "content": "a"}]', [{"role": "user", "content": "a"}]),
    "pdf_max_pages": ("9", 9),
    **dict.fromkeys(("temperature", "top_p", "min_p", "typical_p"), ("0.5", 0.5)),
    **{f"{kind}_penalty": ("1.5", 1.5) for kind in ("repetition", "presence", "frequency")},
    "host": ("::1", "::1"),
    "grpc_port": ("50051", 50051),
    "hostfile": ("/hosts.json", "/hosts.json"),
    "sharding": ("pipeline", "pipeline"),
    "port": ("0", 0),
    "models_max": ("2", 2),
    "memory_limit": ("1.5GB", 3 * 2**29),
    "queue_timeout": ("2m", 120),
    "stall_timeout": ("500ms", 0.5),
    "video_dir_allowlist": ("/clips", ("/clips",)),
    "allow_private_urls": ("yes", True),
    "media_memory": ("1GB", 2**30),
    "media_max_size": ("1MB", 2**20),
    "media_timeout": ("5", 5),
    "image_max_pixels": ("2000000", 2_000_000),
    "fps": ("0.5", 0.5),
    "video_max_frames": ("4", 4),
    "video_sampling": ("even", "even"),
    "video_sound": ("off", "off"),
    "video_mode": ("frames", "frames"),
    "audio_max_duration": ("4h", 14400),
    "audio_backlog": ("1m", 60),
    "realtime_sample_rate": ("16000", 16000),
    "video_transcriber": ("whisper", "whisper"),
    "log_level": ("DEBUG", "debug"),
    "context_length": ("4096", 4096),
    "max_batch": ("4", 4),
    "prefix_cache_size": ("512 MiB", 2**29),
    "dtype": ("float32", "float32"),
    "wired_limit": ("0", 0),
    "trust_remote_code": ("true", True),
}


@pytest.fixture
def configured(tmp_path):
    def configure(*flags, file="", encoding="utf-8", **variables):
        path = tmp_path / "config.toml"
        path.write_bytes(file.encode(encoding))
        arguments = build_parser().parse_args(["serve", "--config", str(path), *flags])
        return load_config(vars(arguments), variables)

    return configure


@pytest.mark.parametrize("name", OPTIONS)
def test_each_setting_is_a_flag_a_variable_and_a_key(configured, name):
    text, value = EXAMPLES[name]
    flags = (
        [flag_name(name), text]
        if OPTIONS[name].type is not SWITCH
        else [flag_name(name if value else f"no_{name}")]
    )
    expected = Settings(**{name: value})
    assert expected != Settings()
    assert configured(*flags).settings() == expected
    assert configured(**{variable_name(name): text}).settings() == expected
    assert configured(file=f"{name} = '{text}'").settings() == expected


def test_flag_beats_variable_beats_section_beats_file(configured):
    file = 'max_batch = 1\n[models."Org/Qwen3.5"]\nmax-batch = 2'

    def batch(*flags, **variables):
        return configured(*flags, file=file, **variables).settings(["org/qwen3.5"]).max_batch

    assert configured(file=file).settings(["other"]).max_batch == 1
    assert batch() == 2
    assert batch(MLXSERVE_MAX_BATCH="3") == 3
    assert batch("--max-batch", "4", MLXSERVE_MAX_BATCH="3") == 4


def test_a_flag_turns_off_what_the_file_turned_on(configured):
    config = configured("--no-trust-remote-code", file="trust_remote_code = true")
    assert config.settings().trust_remote_code is False


def test_several_folders(configured, tmp_path):
    both = ("/a", "/b")
    assert configured("--models-dir", "/a", "--models-dir", "/b").settings().models_dir == both
    assert configured(MLXSERVE_MODELS_DIR=os.pathsep.join(both)).settings().models_dir == both
    beside_the_file = configured(file='models_dir = ["/a", "b"]').settings().models_dir
    assert beside_the_file == ("/a", str(tmp_path / "b"))


def test_a_file_may_have_a_bom_crlf_and_loose_spellings(configured, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    plain = f'memory_limit = "16GB"\nmodels_dir = ["{tmp_path}/m"]\ncache_dir = "{tmp_path}/c"\n'
    saved = '# é\r\nMemory-Limit = "16 GiB"\r\nmodels-dir = "~/m"\r\ncache-dir = "~/c"'
    expected = configured(file=plain).settings()
    assert configured(file=saved, encoding="utf-8-sig").settings() == expected


def test_origins_in_a_variable_are_separated_by_commas(configured):
    origins = configured(MLXSERVE_CORS_ORIGIN="http://a:1, app://b").settings().cors_origin
    assert origins == ("http://a:1", "app://b")


def test_the_default_file_is_read_if_it_exists(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_config({}, {}).settings() == Settings()
    (tmp_path / ".config" / "mlxserve").mkdir(parents=True)
    (tmp_path / ".config" / "mlxserve" / "config.toml").write_text("port = 9")
    assert load_config({}, {}).settings().port == 9


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("port = ", "not valid TOML"),
        ("prot = 1", "unknown setting `prot`; did you mean `port`"),
        ("port = 70000", "`port`: expected a whole number from 0 to 65535, not 70000"),
        ("port = [1]", "a single value"),
        ('memory_limit = "lots"', "a size such as"),
        ("max_batch = 1\nmax-batch = 2", "set twice"),
        ("models = 1", "one section a model"),
        ("[models.a]\nport = 1", "for the whole server"),
        ("[models.qwen3.5]\nmax_batch = 1", "needs quotes"),
    ],
)
def test_a_mistake_names_the_file_and_the_cause(configured, file, message):
    with pytest.raises(ServeError, match=rf"config\.toml.*{message}"):
        configured(file=file)


def test_a_bad_variable_or_an_absent_file_is_named(configured):
    with pytest.raises(ServeError, match="MLXSERVE_PORT: expected"):
        configured(MLXSERVE_PORT="http")
    with pytest.raises(ServeError, match=r"cannot read the settings file absent\.toml"):
        load_config({}, {"MLXSERVE_CONFIG": "absent.toml"})


def test_an_empty_item_is_not_the_current_folder(configured):
    settings = configured(MLXSERVE_VIDEO_DIR_ALLOWLIST=":/clips:").settings()
    assert settings.video_dir_allowlist == ("/clips",)


def test_an_adapter_cannot_be_named_latest(configured):
    with pytest.raises(ServeError, match="rename the folder `latest`"):
        configured("--adapter", "/runs/latest")
