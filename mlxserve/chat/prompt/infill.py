"""Fill-in-the-middle (FIM) prompts for code models."""

from collections.abc import Iterable
from typing import Final

from mlxserve.models.tokenizer import LONGEST_TOKEN, Tokenizer
from mlxserve.protocol.errors import Fault, field_error
from mlxserve.protocol.notices import notify
from mlxserve.protocol.request import TextPrompt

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
# What marks a repository's name, and each of its files: Qwen's, StarCoder's and CodeGemma's.
_REPOSITORY_MARKERS = ("<|repo_name|>", "<repo_name>")
_FILE_MARKERS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
# Other files leave this many tokens of the context for the reply, or a quarter if that is less.
_REPLY_TOKENS = 512


def infill_tokens(
    prompt: TextPrompt, tokenizer: Tokenizer, context_length: int
) -> tuple[list[int], set[int]]:
    """Return the FIM prompt, and the extra tokens that end the reply."""
    for layout in _FORMATS:
        names = [part for part in layout if isinstance(part, str)]
        markers = _find_tokens(names, tokenizer)
        if len(markers) == len(names):
            break
    else:
        field = "suffix" if prompt.files is None else "input_suffix"
        raise field_error(
            field,
            "needs a model that can fill in the middle, and this has no tokens for it",
            Fault.UNSUPPORTED,
        )
    start = tokenizer.encode("", add_special=True)[:1]
    if start != [tokenizer.start_token]:
        start = []
    texts = {PREFIX: prompt.text, SUFFIX: prompt.suffix or ""}
    tokens = []
    for part in layout:
        if isinstance(part, str):
            tokens.append(markers[part])
        else:
            tokens += tokenizer.encode(texts[part])
    room = context_length - min(_REPLY_TOKENS, context_length // 4) - len(start) - len(tokens)
    tokens = start + _other_files(prompt.files or [], tokenizer, room) + tokens
    endings = _find_tokens(_END_TOKENS, tokenizer) | markers
    return tokens, set(endings.values())


def _find_tokens(names: Iterable[str], tokenizer: Tokenizer) -> dict[str, int]:
    """The token of each of these names that is in the vocabulary."""
    found = {name: tokenizer.find(name) for name in names}
    return {name: token for name, token in found.items() if token is not None}


def _other_files(files: list[tuple[str, str]], tokenizer: Tokenizer, room: int) -> list[int]:
    """As many of the last files as fit, in the model's format for a repository if it has one."""

    def plain(text: str) -> list[int]:
        return tokenizer.encode_plain(text, special=False)[0]

    def first_marker(names: tuple[str, ...]) -> list[int]:
        return list(_find_tokens(names, tokenizer).values())[:1]

    repository, separator = first_marker(_REPOSITORY_MARKERS), first_marker(_FILE_MARKERS)
    head: list[int] = []
    tail: list[int] = []
    if repository:
        head = repository + plain("project\n")
    if separator:
        # The file being edited comes last. Editors do not send its name.
        tail = separator + plain("file\n")
    room -= len(head) + len(tail)
    kept: list[int] = []
    num_left_out = len(files)
    for name, text in reversed(files):
        if len(name) + len(text) > room * LONGEST_TOKEN:
            break
        title = f"{name or 'file'}\n"
        if not separator:
            title = f"\n\n--- {name or 'snippet'} ---\n\n"
        tokens = separator + plain(title + text)
        if len(tokens) > room:
            break
        kept = tokens + kept
        room -= len(tokens)
        num_left_out -= 1
    if num_left_out:
        notify(f"left out the first {num_left_out} extra files: the context is full", "input_extra")
    if not kept:
        return []
    return head + kept + tail
