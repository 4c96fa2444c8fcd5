"""Tokenizes an embedding or rerank request into rows that fit the model's context."""

from mlxserve.core.encoding import EncodeRequest
from mlxserve.core.errors import Fault, ServeError
from mlxserve.worker.embed.encoder import EncoderInput
from mlxserve.worker.embed.recipe import Recipe
from mlxserve.worker.models.tokenizer import LONGEST_TOKEN, Tokenizer, check_tokens

# The prompt that Qwen3-Reranker was trained on.
_RERANK_PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_RERANK_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_DEFAULT_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class RowBuilder:
    """Adds a model's prompts to a request's inputs, then tokenizes and truncates them."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        recipe: Recipe,
        max_length: int,
        vocab_size: int,
        is_llm_reranker: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._recipe = recipe
        self._max_length = max_length
        self._vocab_size = vocab_size
        self._rerank_template = (
            (tokenizer.encode(_RERANK_PREFIX), tokenizer.encode(_RERANK_SUFFIX))
            if is_llm_reranker
            else None
        )

    def rows(self, request: EncodeRequest) -> list[EncoderInput]:
        """One row for each input. An embedding model that reranks gets the query first."""
        if request.instruction and not self._rerank_template:
            message = "`instruction` is only for a reranker that reads one, such as Qwen3-Reranker"
            raise ServeError(message, Fault.UNSUPPORTED, "instruction")
        items = [(f"{request.where}[{index}]", item) for index, item in enumerate(request.inputs)]
        query, prompts = request.query, self._recipe.prompts
        if query is None:
            prompt = self._prompt(request.prompt_name)
            return [self._single_row(request, where, item, prompt) for where, item in items]
        if self._recipe.pooling is None:
            return [self._pair_row(request, where, query, str(item)) for where, item in items]
        prompt = prompts.get("document", prompts.get("passage", self._prompt(None)))
        query_row = self._single_row(
            request, "query", query, prompts.get("query", self._prompt(None))
        )
        return [
            query_row,
            *(self._single_row(request, where, item, prompt) for where, item in items),
        ]

    def _prompt(self, name: str | None) -> str:
        """The checkpoint's prompt of this name, or else its default one."""
        prompts = self._recipe.prompts
        if name and name not in prompts:
            known = ", ".join(prompts) or "none"
            message = f"`prompt_name` is {name[:200]!r}, and this model has {known}"
            raise ServeError(message, field="prompt_name")
        return prompts.get(name or self._recipe.default_prompt or "", "")

    def _single_row(
        self, request: EncodeRequest, where: str, item: str | list[int], prompt: str
    ) -> EncoderInput:
        if isinstance(item, str):
            text = (prompt + item).lower() if self._recipe.lower_case else prompt + item
            return self._tokenize(request, where, text)
        check_tokens(item, self._vocab_size, where)
        if request.truncate and len(item) > (limit := self._limit(request)):
            # Keep the end token, which a decoder's embedding is read from.
            ending = item[-1:] if item[-1] in self._tokenizer.control_tokens else []
            item = item[: limit - len(ending)] + ending
        return self._check_length(request, where, EncoderInput(item, [0] * len(item)))

    def _pair_row(
        self, request: EncodeRequest, where: str, query: str, document: str
    ) -> EncoderInput:
        """A reranker's row, which holds both the query and a document."""
        if not self._rerank_template:
            return self._tokenize(request, where, query, document)
        prefix, suffix = self._rerank_template
        question = f"<Instruct>: {request.instruction or _DEFAULT_INSTRUCTION}\n"
        question += f"<Query>: {query}\n<Document>:"
        head, _ = self._tokenizer.encode_plain(
            self._limit_characters(request, "query", question), special=False
        )
        text = self._limit_characters(request, where, f"{question} {document}")
        body, _ = self._tokenizer.encode_plain(text, special=False)
        room = self._limit(request) - len(prefix) - len(suffix)
        # Only the document may be cut.
        if request.truncate and room > len(head):
            body = body[:room]
        tokens = [*prefix, *body, *suffix]
        return self._check_length(request, where, EncoderInput(tokens, [0] * len(tokens)))

    def _tokenize(self, request: EncodeRequest, where: str, *texts: str) -> EncoderInput:
        first, *second = (self._limit_characters(request, where, text) for text in texts)
        limit = self._limit(request) if request.truncate else None
        encoded = self._tokenizer.encode_plain(first, next(iter(second), None), limit)
        return self._check_length(request, where, EncoderInput(*encoded))

    def _limit_characters(self, request: EncodeRequest, where: str, text: str) -> str:
        """Cut or refuse a text that cannot fit, before it is tokenized.

        Tokenizing takes a hundred times a text's memory.
        """
        max_characters = self._max_length * LONGEST_TOKEN
        if len(text) > max_characters and not request.truncate:
            raise self._too_long(request, where, f"{len(text)} characters")
        return text[:max_characters]

    def _check_length(self, request: EncodeRequest, where: str, row: EncoderInput) -> EncoderInput:
        if not row.tokens:
            raise ServeError(f"`{where}` is empty", field=where)
        if len(row.tokens) > self._limit(request):
            raise self._too_long(request, where, f"{len(row.tokens)} tokens")
        return row

    def _limit(self, request: EncodeRequest) -> int:
        return min(request.max_tokens or self._max_length, self._max_length)

    def _too_long(self, request: EncodeRequest, where: str, size: str) -> ServeError:
        paired = " with the query" if self._recipe.pooling is None and where != "query" else ""
        advice = "shorten it, or set `truncate`"
        if request.truncate:
            # What is left is never cut: the special tokens, and a Qwen3-Reranker's query.
            advice = (
                "shorten the query"
                if self._rerank_template
                else "that is too few for its special tokens"
            )
        message = f"`{where}` has {size}{paired}, and the limit is {self._limit(request)} tokens"
        return ServeError(f"{message}: {advice}", Fault.CONTEXT_EXCEEDED, where)
