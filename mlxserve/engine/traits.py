"""What the probe has found out about a model. Plain data, for the scheduler and for other ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    """What the probe found. Each `..._because` is None, or says why that fast path is not used."""

    dtype: str
    vocabulary: int
    unbatched_because: str | None = None
    # Attention by group, which is also attention on a quantized cache as it is stored.
    ungrouped_because: str | None = None
    # Recomputing recurrent state without a second pass. None too if there is no such state.
    unreplayed_because: str | None = None
    # Whether one replay can take rows to different positions.
    pads_replay: bool = False
    is_recurrent: bool = False
    needs_snapshots: bool = True
    # Whether one can be taken from inside a pass, so that prefill need not stop for it.
    snapshots_in_pass: bool = False
    # What a row costs: this much for each token, and this much whatever its length.
    token_bytes: int = 0
    state_bytes: int = 0
    # Attention's scores in a prefill, for a pair of tokens. 0 if a fused kernel holds none.
    score_bytes: int = 0
    # How many tokens a step with drafts may feed a row. Empty if the model takes no drafts.
    draft_widths: tuple[int, ...] = ()
    # Whether evaluating a step's logits evaluates all of its keys and values too.
    logits_read_cache: bool = False

    def fast_paths(self, kv_bits: int | None) -> dict[str, str | None]:
        """The fast paths that apply to this model, each with None or the reason that it is off."""
        paths = {"batching": self.unbatched_because, "grouped_attention": self.ungrouped_because}
        if kv_bits:
            paths["quantized_attention"] = self.ungrouped_because
        if self.is_recurrent:
            paths["recurrent_replay"] = self.unreplayed_because
        unfused = "MLX has no fused prefill kernel for its heads on this device"
        no_drafts = "its cache cannot be rewound, or a wider step would lose its fused kernel"
        return paths | {
            "fused_attention": unfused if self.score_bytes else None,
            "speculative_decoding": None if self.draft_widths else no_drafts,
        }
