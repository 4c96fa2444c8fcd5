"""A request's options for the logits processors. The defaults ask for none of them."""

from msgspec import Struct

DRY_BREAKERS = ("\n", ":", '"', "*")
# The window of a request that asks for every token. None would get the model's default one.
EVERY_TOKEN = 2**31 - 1


class Dry(Struct, frozen=True):
    """DRY ("don't repeat yourself"): a penalty on a token that would extend a repeated run.

    It is `multiplier * base ** (length - allowed_length)`, for a run of at least that length.
    """

    multiplier: float
    base: float = 1.75
    allowed_length: int = 2
    # How many of the last tokens are searched, or None for all.
    window: int | None = None
    # A run does not reach back past a token that holds one of these.
    breakers: tuple[str, ...] = DRY_BREAKERS


class TokenRun(Struct, frozen=True):
    """A bias on the last of these tokens, wherever the reply ends with the others."""

    tokens: tuple[int, ...]
    bias: float


class LogitsOptions(Struct, frozen=True, kw_only=True):
    """What changes the logits, besides `Sampling` and a bias."""

    # How many of the last tokens each of Sampling's penalties counts, or None for all.
    repetition_window: int | None = None
    presence_window: int | None = None
    frequency_window: int | None = None
    dry: Dry | None = None
    # 1 turns it off, and None leaves it to the checkpoint.
    typical_p: float | None = None
    # XTC ("exclude top choices"): how often it applies, and the probability of a top choice.
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    # Unless it is empty, no other token is sampled.
    allowed_tokens: tuple[int, ...] = ()
    bad_words: tuple[str, ...] = ()
    # Only a checkpoint's generation_config.json sets these two.
    biased_runs: tuple[TokenRun, ...] = ()
    # No reply begins with one of these.
    banned_first: tuple[int, ...] = ()
