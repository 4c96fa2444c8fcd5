"""A checkpoint's tokenizer and chat template."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from mlx_lm.utils import load_tokenizer
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mlxserve.hub.checkpoint.files import broken, has_vocabulary, read_json
from mlxserve.hub.checkpoint.templates import read_chat_template
from mlxserve.protocol.errors import describe, field_error

# No real text has this many characters to a token, on average.
LONGEST_TOKEN = 32
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}
# Clients that parse replies themselves send these back in the text, and mean the tokens.
_MODEL_MARKUP = re.compile(r"</?(think|tool_call|tool_response|arg_key|arg_value)>")
# A character that merges with no other.
_SEPARATOR = "\x02"


class Tokenizer:
    """Wraps transformers' tokenizer, and adds each token's exact bytes, for streaming."""

    def __init__(
        self, folder: Path, trust_remote_code: bool, template_file: str | None = None
    ) -> None:
        """`template_file` holds a chat template that replaces the checkpoint's."""
        self._folder = folder
        self._options = {"trust_remote_code": trust_remote_code}
        # Given no vocabulary at all, transformers builds an empty tokenizer without complaint.
        if not trust_remote_code and not has_vocabulary(folder):
            raise broken(folder / "tokenizer.json", "is missing")
        try:
            self._inner: Any = AutoTokenizer.from_pretrained(folder, **self._options)
        except Exception as error:
            for file in sorted(folder.glob("[!.]*token*.json")):
                read_json(file)
            raise broken(
                folder / "tokenizer.json", f"cannot be loaded ({describe(error)})"
            ) from error
        jinja = folder / "chat_template.jinja"
        self.template_file = jinja if jinja.exists() else folder / "tokenizer_config.json"
        # Vision checkpoints keep the template that handles images with their processor's files.
        for name in ("processor_config.json", "chat_template.json"):
            template = read_json(folder / name, required=False).get("chat_template")
            if template:
                self._inner.chat_template = template
                self.template_file = folder / name
        if template_file:
            self._inner.chat_template = read_chat_template(template_file)
            self._inner.init_kwargs.pop("chat_template_type", None)
            self.template_file = Path(template_file)
        self._pieces: dict[int, bytes] = {}
        # A token is decoded after this one, so that it keeps its leading space.
        self._anchor = self.encode("a")[-1:]
        self._anchor_length = len(self.decode(self._anchor))
        self.size = len(self._inner)
        self.end_token: int | None = self._inner.eos_token_id
        self.start_token: int | None = self._inner.bos_token_id
        # How a checkpoint may describe its own replies, for transformers' parser.
        self.response_template: dict[str, Any] | None = getattr(
            self._inner, "response_template", None
        )
        added = self._inner.added_tokens_decoder
        self._added_names = [token.content for token in added.values()]
        self.added_tokens = frozenset(added)
        self.control_tokens = frozenset(token for token in added if added[token].special)
        # SentencePiece puts a space before a text's first word, and takes it off when decoding.
        self.adds_leading_space = b"".join(map(self.piece, self.encode("a"))) == b" a"

    @property
    def template(self) -> str | None:
        template = self._inner.chat_template
        if isinstance(template, dict):
            return template.get("default")
        return template or None

    @property
    def template_source(self) -> str:
        """The text of all its templates. Some checkpoints have another one for tools."""
        template = self._inner.chat_template
        if isinstance(template, dict):
            return "\n".join(template.values())
        return template or ""

    @cached_property
    def apply_template(self) -> Callable[..., str] | None:
        """The checkpoint's own template, or else the one that mlx-lm keeps for its family."""
        source = self._inner
        if not self.template or "chat_template_type" in source.init_kwargs:
            source = load_tokenizer(self._folder, self._options)
            if not source.has_chat_template:
                return None
        render: Callable[..., str] = source.apply_chat_template
        return render

    def encode(self, text: str, add_special: bool = False) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=add_special, verbose=False))

    def encode_plain(
        self, text: str, second: str | None = None, limit: int | None = None, special: bool = True
    ) -> tuple[list[int], list[int]]:
        """Encode a text or a pair of texts, into token ids and token type ids.

        A special token that is typed in the text stays text.
        """
        # As a batch of one, since an empty second text would otherwise be taken for none.
        encoded = self._inner(
            [text],
            None if second is None else [second],
            add_special_tokens=special,
            truncation=limit is not None,
            max_length=limit,
            split_special_tokens=True,
            return_token_type_ids=True,
            verbose=False,
        )
        return encoded["input_ids"][0], encoded["token_type_ids"][0]

    def encode_within(self, text: str) -> list[int]:
        """Encode as in the middle of a text, where SentencePiece adds no leading space."""
        return self.encode(_SEPARATOR + text)[len(self.encode(_SEPARATOR)) :]

    def encode_apart(self, pieces: list[str]) -> list[int]:
        """Encode the pieces as one text, in which no token spans two pieces."""
        rest = (token for piece in pieces[1:] for token in self.encode_within(piece))
        return [*self.encode(pieces[0]), *rest]

    @property
    def control_strings(self) -> set[str]:
        """The special tokens, and role markers that are not marked so, such as DeepSeek's."""

        source = self.template_source

        def is_control(added: Any) -> bool:
            text = added.content
            in_template = text[:1] in "<[" and len(text) > 2 and text in source
            marker = in_template or text.startswith(("<|", "<\uff5c"))
            return bool(added.special or (marker and not _MODEL_MARKUP.fullmatch(text)))

        return {
            added.content
            for added in self._inner.added_tokens_decoder.values()
            if is_control(added)
        }

    def decode(self, tokens: list[int]) -> str:
        return str(self._inner.decode(tokens, clean_up_tokenization_spaces=False))

    def find(self, name: str) -> int | None:
        """The id of the token with exactly this name, if the vocabulary has one."""
        token: int | None = self._inner.convert_tokens_to_ids(name)
        # An unknown name gives the id of the unknown token.
        if token is None or self._token_name(token) != name:
            return None
        return token

    def leading_added_token(self, text: str) -> str:
        """The longest added token that this text starts with, or "" if there is none."""
        return max(filter(text.startswith, self._added_names), key=len, default="")

    def piece(self, token: int) -> bytes:
        """The bytes that a token adds in the middle of a text, which may be part of a character."""
        if token not in self._pieces:
            self._pieces[token] = self._decode_piece(token)
        return self._pieces[token]

    def _decode_piece(self, token: int) -> bytes:
        name = self._token_name(token)
        if name is None:
            return b""
        text = self.decode([*self._anchor, token])[self._anchor_length :]
        if "\ufffd" in text:
            byte = _BYTE_PIECE.fullmatch(name)
            if byte:
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF_CHARACTER for character in name):
                return bytes(_BYTE_OF_CHARACTER[character] for character in name)
        return text.encode()

    def _token_name(self, token: int) -> str | None:
        # A model's output layer is often padded past the end of its vocabulary.
        try:
            name: str | None = self._inner.convert_ids_to_tokens(token)
        except (IndexError, KeyError):
            return None
        return name


def check_tokens(tokens: list[int], vocabulary: int, field: str) -> None:
    """Refuse token ids outside the vocabulary.

    The device checks no bounds, so a stray id would read or write other memory.
    """
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocabulary:
            raise field_error(
                field,
                f"holds the token id {token}, but this model's ids run from 0 to {vocabulary - 1}",
            )
