"""The body fields for the logits processors, under llama-server's, vLLM's and mlx-lm's names."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from mlxserve.api.dialects.openai.unsupported import UnsupportedFields
from mlxserve.api.dialects.options import Limit, Probability, TokenId, positive
from mlxserve.api.server.decoding import decode
from mlxserve.protocol.errors import ServeError, field_error
from mlxserve.protocol.logits import DRY_BREAKERS, EVERY_TOKEN, Dry, LogitsOptions

_MAX_ALLOWED_LENGTH = 100
_MAX_BREAKERS = 64
# Less would be zero in float32, and zero times an overflow is not a number.
_MIN_MULTIPLIER = 1e-6

_Word = Annotated[str, Meta(max_length=1000)]


class LogitsFields(UnsupportedFields, kw_only=True):
    """Penalty windows, DRY, typical-p, XTC and bans.

    Clients send DRY's and XTC's parameters whether or not they use them, so those have loose types.
    """

    # One window for all three penalties: -1 is every token, and 0 turns them off.
    repeat_last_n: Limit | None = None
    # mlx-lm has one for each, where 0 is every token.
    repetition_context_size: Limit | None = None
    presence_context_size: Limit | None = None
    frequency_context_size: Limit | None = None
    dry_multiplier: Annotated[float, Meta(ge=0, le=100)] | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    # SillyTavern sends the list as JSON in a string.
    dry_sequence_breakers: list[str] | str | None = None
    typical_p: Probability | None = None
    xtc_probability: Probability | None = None
    xtc_threshold: float | None = None
    allowed_token_ids: Annotated[list[TokenId], Meta(min_length=1)] | None = None
    bad_words: Annotated[list[_Word], Meta(max_length=1000)] | None = None

    def logits_options(self) -> LogitsOptions:
        default = LogitsOptions()
        threshold = default.xtc_threshold if self.xtc_threshold is None else self.xtc_threshold
        return LogitsOptions(
            repetition_window=self._window(self.repetition_context_size),
            presence_window=self._window(self.presence_context_size),
            frequency_window=self._window(self.frequency_context_size),
            dry=self._dry(),
            typical_p=self.typical_p,
            xtc_probability=self.xtc_probability or 0.0,
            xtc_threshold=min(max(threshold, 0.0), 1.0),
            allowed_tokens=tuple(self.allowed_token_ids or ()),
            bad_words=tuple(self.bad_words or ()),
        )

    def _window(self, context_size: int | None) -> int | None:
        """A penalty's window: mlx-lm's field for it, or else `repeat_last_n`."""
        if context_size is not None:
            return positive(context_size) or EVERY_TOKEN
        if self.repeat_last_n == -1:
            return EVERY_TOKEN
        return self.repeat_last_n

    def _dry(self) -> Dry | None:
        multiplier = self.dry_multiplier or 0
        if multiplier < _MIN_MULTIPLIER or self.dry_penalty_last_n == 0:
            return None
        dry = Dry(multiplier, breakers=self._breakers())
        # As in llama-server, a base that would shrink the penalty means the default one.
        if self.dry_base is not None and self.dry_base >= 1:
            dry = replace(dry, base=min(self.dry_base, 100.0))
        if self.dry_allowed_length is not None:
            if not 0 <= self.dry_allowed_length <= _MAX_ALLOWED_LENGTH:
                raise field_error("dry_allowed_length", f"must be from 0 to {_MAX_ALLOWED_LENGTH}")
            dry = replace(dry, allowed_length=max(self.dry_allowed_length, 1))
        if window := positive(self.dry_penalty_last_n):
            dry = replace(dry, window=min(window, 2**31))
        return dry

    def _breakers(self) -> tuple[str, ...]:
        field = "dry_sequence_breakers"
        given = self.dry_sequence_breakers
        if given is None:
            return DRY_BREAKERS
        if isinstance(given, str):
            try:
                given = decode(given.encode(), list[str])
            except ServeError:
                raise field_error(field, "must be a list of strings") from None
        breakers = tuple(sorted(set(given)))
        if len(breakers) > _MAX_BREAKERS or any(len(breaker) > 100 for breaker in breakers):
            cause = f"takes up to {_MAX_BREAKERS} strings, of up to 100 characters"
            raise field_error(field, cause)
        return breakers
