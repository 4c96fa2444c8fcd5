"""`/models` says which fast paths a loaded model uses, and why it does not use the others."""

from tests.support.server import Server

ALWAYS_LISTED = {
    "batching",
    "grouped_attention",
    "mixed_steps",
    "fused_attention",
    "speculative_decoding",
}


def fast_paths(server, model):
    """The reason that each listed path is off, or None if it is in use."""
    server.chat(model)
    paths = server.worker(model)["fast_paths"]
    for path in paths.values():
        assert path == {"in_use": True, "reason": None} or (not path["in_use"] and path["reason"])
    return {name: path["reason"] for name, path in paths.items()}


def unused(paths):
    """The paths that are off, but for fused attention, which depends on the device."""
    return {name for name, reason in paths.items() if reason} - {"fused_attention"}


def test_a_plain_model_uses_them_all(server):
    paths = fast_paths(server, "llama")
    assert (set(paths), unused(paths)) == (ALWAYS_LISTED, set())
    # No device has a fused kernel for heads of this size.
    assert "no fused prefill kernel" in paths["fused_attention"]


def test_a_recurrent_model_replays_its_state(server):
    paths = fast_paths(server, "qwen3.5")
    assert (set(paths), unused(paths)) == (ALWAYS_LISTED | {"recurrent_replay"}, set())


def test_a_quantized_cache_is_attended_as_it_is_stored(models):
    with Server("-m", models / "qwen3", "--kv-bits", 8) as server:
        paths = fast_paths(server, "qwen3")
    assert (set(paths), unused(paths)) == (ALWAYS_LISTED | {"quantized_attention"}, set())


def test_an_unbatched_model_says_why(server):
    paths = fast_paths(server, "afm7")
    assert set(paths) == ALWAYS_LISTED
    assert unused(paths) == {"batching", "grouped_attention", "mixed_steps", "speculative_decoding"}
    assert "cannot tell padding from tokens" in paths["batching"]
    assert paths["batching"] == server.worker("afm7")["unbatched_because"]
