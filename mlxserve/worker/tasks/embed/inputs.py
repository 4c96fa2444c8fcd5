"""Tokenizes an embedding or rerank request into rows that fit the model's context."""

import functools
from typing import NamedTuple

from mlxserve.models.tokenizer import LONGEST_TOKEN, Tokenizer
from mlxserve.protocol.encoding import EncodeRequest
from mlxserve.protocol.errors import Fault, ServeError, field_error
from mlxserve.system.input_queue import yield_point
from mlxserve.worker.tasks.embed.encoder import EncoderInput
from mlxserve.worker.tasks.embed.recipe import Recipe
from mlxserve.worker.tasks.embed.token_ids import check_own_tokens


class Frame(NamedTuple):
    """The chat that a decoder was trained to read its input in."""

    # The system message, and what the user's message holds before the input. Either may name
    # {instruction} and {query}.
    system: str
    lead: str
    # What follows the assistant's header.
    ending: str
    default_instruction: str


_JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
# By family and task.
FRAMES = {
    ("qwen3", "rerank"): Frame(
        _JUDGE,
        "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: ",
        "<think>\n\n</think>\n\n",
        "Given a web search query, retrieve relevant passages that answer the query",
    ),
    ("qwen3_vl", "rerank"): Frame(
        _JUDGE,
        "<Instruct>: {instruction}<Query>:{query}\n<Document>:",
        "",
        "Given a search query, retrieve relevant candidates that answer the query.",
    ),
    ("qwen3_vl", "embedding"): Frame("{instruction}", "", "", "Represent the user's input."),
}


class RowBuilder:
    """Adds a model's prompts to a request's inputs, then tokenizes and truncates them."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        recipe: Recipe,
        max_length: int,
        vocab_size: int,
        frame: Frame | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._recipe = recipe
        self._max_length = max_length
        self._vocab_size = vocab_size
        self._frame = frame

    def rows(self, request: EncodeRequest) -> list[EncoderInput]:
        """One row for each input. An embedding model that reranks gets the query first."""
        if request.instruction and not self._frame:
            cause = "is only for a model that reads one, such as Qwen3-Reranker"
            raise field_error("instruction", cause, Fault.UNSUPPORTED)
        items = [(f"{request.where}[{index}]", item) for index, item in enumerate(request.inputs)]
        limit = request.max_document_tokens
        if limit:
            items = [(where, self._first_tokens(str(item), limit)) for where, item in items]
        query, prompts = request.query, self._recipe.prompts
        if query is None:
            prompt = self._prompt(request.prompt_name)
            return [self._single_row(request, where, item, prompt) for where, item in items]
        if self._recipe.pooling is None:
            return [self._pair_row(request, where, query, str(item)) for where, item in items]
        prompt = prompts.get("document", prompts.get("passage", self._prompt(None)))
        query_prompt = request.instruction or prompts.get("query", self._prompt(None))
        query_row = self._single_row(request, "query", query, query_prompt)
        return [
            query_row,
            *(self._single_row(request, where, item, prompt) for where, item in items),
        ]

    def _first_tokens(self, text: str, count: int) -> str:
        yield_point()
        text = text[: min(count, self._max_length) * LONGEST_TOKEN]
        tokens, _ = self._tokenizer.encode_plain(text, special=False)
        if len(tokens) <= count:
            return text
        return self._tokenizer.decode(tokens[:count])

    def _prompt(self, name: str | None) -> str:
        """The checkpoint's prompt of this name, or else its default one."""
        prompts = self._recipe.prompts
        if name and name not in prompts:
            known = ", ".join(prompts) or "none"
            cause = f"is {name[:200]!r}, and this model has {known}"
            raise field_error("prompt_name", cause)
        return prompts.get(name or self._recipe.default_prompt or "", "")

    def _single_row(
        self, request: EncodeRequest, where: str, item: str | list[int], prompt: str
    ) -> EncoderInput:
        if isinstance(item, str) and self._frame:
            return self._framed_row(request, where, item, prompt)
        if isinstance(item, str):
            text = prompt + item
            if self._recipe.lower_case:
                text = text.lower()
            return self._tokenize(request, where, text)
        check_own_tokens(item, self._tokenizer, self._vocab_size, where)
        limit = self._limit(request)
        is_truncated = bool(request.truncate) and len(item) > limit
        if is_truncated:
            # Keep the end token, which a decoder's embedding is read from.
            ending = item[-1:] if item[-1] in self._tokenizer.control_tokens else []
            item = item[: limit - len(ending)] + ending
        return self._check_length(request, where, EncoderInput(item, [0] * len(item), is_truncated))

    def _pair_row(
        self, request: EncodeRequest, where: str, query: str, document: str
    ) -> EncoderInput:
        """A reranker's row, which holds both the query and a document."""
        if self._frame:
            return self._framed_row(request, where, document, request.instruction, query)
        return self._tokenize(request, where, query, document)

    def _framed_row(
        self,
        request: EncodeRequest,
        where: str,
        text: str,
        instruction: str | None,
        query: str = "",
    ) -> EncoderInput:
        """A decoder's row, which is a chat. Only `text` may be cut."""
        frame, markup = self._frame, self._tokenizer.encode
        assert frame

        def plain(field: str, content: str) -> list[int]:
            limited = self._limit_characters(request, field, content)
            return self._tokenizer.encode_plain(limited, special=False)[0]

        fields = {"instruction": instruction or frame.default_instruction, "query": query}
        system = plain("instruction", "system\n" + frame.system.format(**fields))
        prefix = [*markup("<|im_start|>"), *system, *markup("<|im_end|>\n<|im_start|>")]
        # The embedder's tokenizer adds the token that the vector is read from.
        ending = f"<|im_end|>\n<|im_start|>assistant\n{frame.ending}"
        suffix = markup(ending, add_special=bool(self._recipe.pooling))
        lead = "user\n" + frame.lead.format(**fields)
        head, body = plain("query", lead), plain(where, lead + text)
        room = self._limit(request) - len(prefix) - len(suffix)
        is_truncated = bool(request.truncate) and len(head) < room < len(body)
        if is_truncated:
            body = body[:room]
        tokens = [*prefix, *body, *suffix]
        row = EncoderInput(tokens, [0] * len(tokens), is_truncated)
        return self._check_length(request, where, row)

    def _tokenize(
        self, request: EncodeRequest, where: str, first: str, second: str | None = None
    ) -> EncoderInput:
        first = self._limit_characters(request, where, first)
        if second is not None:
            second = self._limit_characters(request, where, second)
        limit = self._limit(request) if request.truncate else None
        encode = functools.partial(self._tokenizer.encode_plain, first, second)
        tokens, types = encode(limit)
        # The tokenizer does not say whether it cut a row that is full.
        is_truncated = len(tokens) == limit and len(encode(len(tokens) + 1)[0]) > len(tokens)
        return self._check_length(request, where, EncoderInput(tokens, types, is_truncated))

    def _limit_characters(self, request: EncodeRequest, where: str, text: str) -> str:
        """Cut or refuse a text that cannot fit, before it is tokenized.

        Tokenizing takes a hundred times a text's memory.
        """
        max_characters = self._max_length * LONGEST_TOKEN
        if len(text) > max_characters and not request.truncate:
            raise self._too_long(request, where, f"{len(text)} characters")
        return text[:max_characters]

    def _check_length(self, request: EncodeRequest, where: str, row: EncoderInput) -> EncoderInput:
        yield_point()
        if not row.tokens:
            raise field_error(where, "is empty")
        if len(row.tokens) > self._limit(request):
            raise self._too_long(request, where, f"{len(row.tokens)} tokens")
        return row

    def _limit(self, request: EncodeRequest) -> int:
        return min(request.max_tokens or self._max_length, self._max_length)

    def _too_long(self, request: EncodeRequest, where: str, size: str) -> ServeError:
        paired = " with the query" if self._recipe.pooling is None and where != "query" else ""
        if not request.truncate:
            advice = "shorten it, set `truncate`, or serve with --truncate-inputs"
        elif self._frame and paired:
            # A Qwen3-Reranker's query is never cut.
            advice = "shorten the query"
        else:
            advice = "that is too few for its special tokens"
        cause = f"has {size}{paired}, and the limit is {self._limit(request)} tokens"
        return field_error(where, f"{cause}: {advice}", Fault.CONTEXT_EXCEEDED)
