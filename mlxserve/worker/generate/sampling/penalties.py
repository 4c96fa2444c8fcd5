"""The logits processor for logit bias, `min_tokens` and the three penalties.

Token counts live on the device, because a step is launched before the last token has been read.
"""

import mlx.core as mx

from mlxserve.worker.generate.sequence import Sequence

# Finite, so that a grammar which allows nothing but an end token still gets it.
_BAN = 1e4


class LogitsProcessor:
    """One sequence's logit bias, `min_tokens` and repetition, presence and frequency penalties."""

    def __init__(self, sequence: Sequence, vocabulary: int) -> None:
        self._sampling = sequence.sampling
        self._in_prompt = mx.zeros(vocabulary, mx.bool_)
        self._in_prompt[mx.array(sequence.tokens[: sequence.prompt_length])] = True
        self._bias = mx.zeros(vocabulary)
        if bias := {token: by for token, by in sequence.logit_bias.items() if token < vocabulary}:
            self._bias[mx.array(list(bias))] = mx.array(list(bias.values()))
        self._min_tokens = sequence.min_tokens
        self._ends = [token for token in sequence.end_tokens if token < vocabulary]
        self.counts = mx.zeros(vocabulary)
        if sequence.generated:
            self.count(mx.array(sequence.tokens[sequence.prompt_length :]))

    @staticmethod
    def wanted_by(sequence: Sequence) -> bool:
        """Whether any of a sequence's settings changes its logits."""
        sampling = sequence.sampling
        return bool(
            sequence.logit_bias
            or sequence.min_tokens
            or sampling.repetition_penalty != 1
            or sampling.presence_penalty
            or sampling.frequency_penalty
        )

    def apply(self, logits: mx.array, drafts: list[int], position: int) -> mx.array:
        """Process the logits of a token, and those after each of its draft tokens.

        A draft token counts as generated for those after it. The repetition penalty also counts the
        prompt, as in transformers; the others don't, as at OpenAI.
        """
        sampling = self._sampling
        logits = logits.astype(mx.float32)
        counts = self.counts
        if drafts:
            drafted = mx.array([-1, *drafts])[:, None] == mx.arange(len(counts))
            counts = counts + mx.cumsum(drafted.astype(counts.dtype), axis=0)
        sampled = counts > 0
        if (factor := sampling.repetition_penalty) != 1:
            damped = mx.where(logits > 0, logits / factor, logits * factor)
            logits = mx.where(sampled | self._in_prompt, damped, logits)
        if sampling.presence_penalty or sampling.frequency_penalty:
            logits -= sampling.presence_penalty * sampled + sampling.frequency_penalty * counts
        logits = logits + self._bias
        if self._ends and position < self._min_tokens:
            logits[: self._min_tokens - position, mx.array(self._ends)] -= _BAN
        return logits

    def count(self, tokens: mx.array) -> None:
        """Count tokens as generated."""
        self.counts = self.counts.at[tokens].add(1)
