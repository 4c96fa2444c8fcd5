"""Fill-in-the-middle (FIM) prompts for code models."""

from typing import Final

from mlxserve.core.errors import Fault, ServeError
from mlxserve.worker.models.tokenizer import Tokenizer

PREFIX: Final = 0
SUFFIX: Final = 1

# A format is recognised by its marker tokens, all of which must be in the vocabulary.
_FORMATS: list[tuple[str | int, ...]] = [
    ("<|fim_prefix|>", PREFIX, "<|fim_suffix|>", SUFFIX, "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", PREFIX, "<fim_suffix>", SUFFIX, "<fim_middle>"),  # StarCoder, Granite
    ("<｜fim▁begin｜>", PREFIX, "<｜fim▁hole｜>", SUFFIX, "<｜fim▁end｜>"),  # noqa: RUF001 (DeepSeek)
    ("<|code_prefix|>", PREFIX, "<|code_suffix|>", SUFFIX, "<|code_middle|>"),  # GLM
    ("▁<PRE>", PREFIX, "▁<SUF>", SUFFIX, "▁<MID>"),  # Code Llama
    ("[SUFFIX]", SUFFIX, "[PREFIX]", PREFIX),  # Codestral
]
# Models end a middle with these, and their generation_config.json seldom lists them.
_END_TOKENS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<|file_sep|>",
    "<|file_separator|>",
    "<file_sep>",
    "▁<EOT>",
)


def infill_tokens(prefix: str, suffix: str, tokenizer: Tokenizer) -> tuple[list[int], set[int]]:
    """Return the FIM prompt, and the extra tokens that end the reply."""
    for layout in _FORMATS:
        names = [part for part in layout if isinstance(part, str)]
        markers = {name: token for name in names if (token := tokenizer.find(name)) is not None}
        if len(markers) == len(names):
            break
    else:
        raise ServeError(
            "`suffix` needs a model that can fill in the middle, and this one has no tokens for it",
            Fault.UNSUPPORTED,
            "suffix",
        )
    tokens = [
        token
        for token in tokenizer.encode("", add_special=True)[:1]
        if token == tokenizer.start_token
    ]
    for part in layout:
        tokens += (
            [markers[part]] if isinstance(part, str) else tokenizer.encode((prefix, suffix)[part])
        )
    endings = {token for name in _END_TOKENS if (token := tokenizer.find(name)) is not None}
    return tokens, endings | set(markers.values())
