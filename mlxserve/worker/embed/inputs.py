"""A request's texts as rows of tokens, each within the model's length."""

from mlxserve.core.encoding import EncodeRequest
from mlxserve.core.errors import Fault, ServeError
from mlxserve.worker.embed.encoder import EncoderInput
from mlxserve.worker.embed.recipe import Recipe
from mlxserve.worker.models.tokenizer import LONGEST_TOKEN, Tokenizer, check_tokens

# The words that Qwen3-Reranker was trained on.
_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


class Inputs:
    def __init__(
        self, tokenizer: Tokenizer, recipe: Recipe, length: int, vocabulary: int, judges: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._recipe = recipe
        self._length = length
        self._vocabulary = vocabulary
        self._frame = (tokenizer.encode(_OPENING), tokenizer.encode(_CLOSING)) if judges else None

    def rows(self, request: EncodeRequest) -> list[EncoderInput]:
        """An embedding model that is asked to rank has the query as its first row."""
        if request.instruction and not self._frame:
            message = "`instruction` is only for a reranker that reads one, such as Qwen3-Reranker"
            raise ServeError(message, Fault.UNSUPPORTED, "instruction")
        items = [(f"{request.where}[{n}]", each) for n, each in enumerate(request.inputs)]
        query, prompts = request.query, self._recipe.prompts
        if query is None:
            lead = self._prompt(request.prompt_name)
            return [self._single(request, where, each, lead) for where, each in items]
        if self._recipe.pooling is None:
            return [self._pair(request, where, query, str(each)) for where, each in items]
        lead = prompts.get("document", prompts.get("passage", self._prompt(None)))
        asked = self._single(request, "query", query, prompts.get("query", self._prompt(None)))
        return [asked, *(self._single(request, where, each, lead) for where, each in items)]

    def _prompt(self, name: str | None) -> str:
        prompts = self._recipe.prompts
        if name and name not in prompts:
            known = ", ".join(prompts) or "none"
            message = f"`prompt_name` is {name[:200]!r}, and this model has {known}"
            raise ServeError(message, field="prompt_name")
        return prompts.get(name or self._recipe.default_prompt or "", "")

    def _single(
        self, request: EncodeRequest, where: str, item: str | list[int], lead: str
    ) -> EncoderInput:
        if isinstance(item, str):
            text = (lead + item).lower() if self._recipe.lower_case else lead + item
            return self._encoded(request, where, text)
        check_tokens(item, self._vocabulary, where)
        if request.truncate and len(item) > (limit := self._limit(request)):
            # An end token is what a decoder's embedding is read from.
            ending = item[-1:] if item[-1] in self._tokenizer.control_tokens else []
            item = item[: limit - len(ending)] + ending
        return self._checked(request, where, EncoderInput(item, [0] * len(item)))

    def _pair(self, request: EncodeRequest, where: str, query: str, document: str) -> EncoderInput:
        if not self._frame:
            return self._encoded(request, where, query, document)
        opening, closing = self._frame
        asked = f"<Instruct>: {request.instruction or _INSTRUCTION}\n<Query>: {query}\n<Document>:"
        head, _ = self._tokenizer.encode_plain(
            self._bounded(request, "query", asked), special=False
        )
        text = self._bounded(request, where, f"{asked} {document}")
        body, _ = self._tokenizer.encode_plain(text, special=False)
        room = self._limit(request) - len(opening) - len(closing)
        # Only the document may be cut.
        if request.truncate and room > len(head):
            body = body[:room]
        tokens = [*opening, *body, *closing]
        return self._checked(request, where, EncoderInput(tokens, [0] * len(tokens)))

    def _encoded(self, request: EncodeRequest, where: str, *texts: str) -> EncoderInput:
        first, *second = (self._bounded(request, where, text) for text in texts)
        limit = self._limit(request) if request.truncate else None
        encoded = self._tokenizer.encode_plain(first, next(iter(second), None), limit)
        return self._checked(request, where, EncoderInput(*encoded))

    def _bounded(self, request: EncodeRequest, where: str, text: str) -> str:
        """Tokenizing takes a hundred times a text's memory."""
        most = self._length * LONGEST_TOKEN
        if len(text) > most and not request.truncate:
            raise self._too_long(request, where, f"{len(text)} characters")
        return text[:most]

    def _checked(self, request: EncodeRequest, where: str, row: EncoderInput) -> EncoderInput:
        if not row.tokens:
            raise ServeError(f"`{where}` is empty", field=where)
        if len(row.tokens) > self._limit(request):
            raise self._too_long(request, where, f"{len(row.tokens)} tokens")
        return row

    def _limit(self, request: EncodeRequest) -> int:
        return min(request.max_tokens or self._length, self._length)

    def _too_long(self, request: EncodeRequest, where: str, size: str) -> ServeError:
        paired = " with the query" if self._recipe.pooling is None and where != "query" else ""
        advice = "shorten it, or set `truncate`"
        if request.truncate:
            # What is left is never cut: the special tokens, and a Qwen3-Reranker's query.
            advice = (
                "shorten the query" if self._frame else "that is too few for its special tokens"
            )
        message = f"`{where}` has {size}{paired}, and the limit is {self._limit(request)} tokens"
        return ServeError(f"{message}: {advice}", Fault.CONTEXT_EXCEEDED, where)
