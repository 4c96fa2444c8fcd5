"""What the probe has found out about a model. Plain data, for the scheduler and for other ranks."""

from dataclasses import dataclass

# What unfused attention's scores may always take. It is part of a worker's PROCESS_BYTES.
BASE_SCORE_BYTES = 2**25


@dataclass(frozen=True)
class Traits:
    """A model's cache sizes and fast paths. A `..._because` says why one is off, or is None."""

    dtype: str
    vocabulary: int
    unbatched_because: str | None = None
    # Attention by block, and so also in tiles, and on a quantized cache as it is stored.
    ungrouped_because: str | None = None
    # Recomputing recurrent state without a second pass. None too if there is no such state.
    unreplayed_because: str | None = None
    # One pass for rows with different numbers of tokens.
    unpacked_because: str | None = None
    # Whether one replay can take rows to different positions.
    pads_replay: bool = False
    is_recurrent: bool = False
    needs_snapshots: bool = True
    # Whether one can be taken from inside a pass, so that prefill need not stop for it.
    snapshots_in_pass: bool = False
    # Whether its last layers write no cache, and so never run in a pass that wants no logits.
    borrows_cache: bool = False
    # What a row holds: this much for each token, this much for each token in its sliding window,
    # and this much whatever its length.
    token_bytes: int = 0
    window: int = 0
    window_token_bytes: int = 0
    recurrent_bytes: int = 0
    # An estimate of one token's activations in a pass. 0 if there is none.
    activation_bytes: int = 0
    # Attention's scores in a prefill, for a pair of tokens. 0 if a fused kernel holds none.
    score_bytes: int = 0
    # How many tokens a step with drafts may feed a row. Empty if the model takes no drafts.
    draft_widths: tuple[int, ...] = ()
    # Whether evaluating a step's logits evaluates all of its keys and values too.
    logits_read_cache: bool = False

    @property
    def snapshot_bytes(self) -> int:
        return self.window * self.window_token_bytes + self.recurrent_bytes

    @property
    def unmixed_because(self) -> str | None:
        """Why prefill chunks do not share a pass with the tokens that are sampled from."""
        if self.borrows_cache and not self.unpacked_because:
            return "its last layers borrow their KV cache, and a pass of only prefill skips them"
        return self.unpacked_because

    def fast_paths(self, kv_bits: int | None) -> dict[str, str | None]:
        """The fast paths that apply to this model, each with None or the reason that it is off."""
        paths = {
            "batching": self.unbatched_because,
            "grouped_attention": self.ungrouped_because,
            "mixed_steps": self.unmixed_because,
            "fused_attention": None,
            "speculative_decoding": None,
        }
        if kv_bits:
            paths["quantized_attention"] = self.ungrouped_because
        if self.is_recurrent:
            paths["recurrent_replay"] = self.unreplayed_because
        if self.score_bytes:
            paths["fused_attention"] = (
                "MLX has no fused prefill kernel for its heads on this device"
            )
        if not self.draft_widths:
            reason = "its cache cannot be rewound, or a wider step would lose its fused kernel"
            paths["speculative_decoding"] = reason
        return paths
