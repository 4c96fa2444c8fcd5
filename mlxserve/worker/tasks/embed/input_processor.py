"""Opens an embedding model or a reranker, and tokenizes its requests, without its weights."""

from pathlib import Path

from msgspec.structs import replace

from mlxserve.hub.checkpoint.detect import ENCODERS
from mlxserve.hub.checkpoint.files import broken
from mlxserve.hub.checkpoint.memory import estimate_memory, usable_context
from mlxserve.hub.checkpoint.model_config import text_setting
from mlxserve.models.checkpoint import inspect
from mlxserve.models.tokenizer import Tokenizer, check_tokens
from mlxserve.protocol import wire
from mlxserve.protocol.capabilities import TaskName
from mlxserve.protocol.encoding import EncodeRequest
from mlxserve.protocol.errors import field_error
from mlxserve.protocol.request import Sampling
from mlxserve.settings.declared import Settings
from mlxserve.worker.task import unsupported
from mlxserve.worker.tasks.embed.encoder import Encoder
from mlxserve.worker.tasks.embed.inputs import FRAMES, RowBuilder
from mlxserve.worker.tasks.embed.job import EmbedJob
from mlxserve.worker.tasks.embed.recipe import read_recipe

# A bound on what one call may tokenize. It is more than any model's context.
_MAX_CHARACTERS = 2**22


class EmbedInputProcessor:
    """Validates and tokenizes requests for one checkpoint, and loads its model when asked."""

    def __init__(self, path: str, settings: Settings, task: TaskName, on_cpu: bool) -> None:
        self._settings = settings
        self._checkpoint = checkpoint = inspect(Path(path), settings.trust_remote_code, task)
        self._recipe = read_recipe(checkpoint, task, settings.pooling)
        self._memory = estimate_memory(checkpoint, settings, on_cpu)
        self._tokenizer = Tokenizer(checkpoint.folder, settings.trust_remote_code)
        self._hidden_size, self._vocab_size = map(self._config_size, ("hidden_size", "vocab_size"))
        family = checkpoint.family
        causal = family not in ENCODERS
        fitting = self._memory.fitting_context(settings.memory_bytes)
        self._max_length = usable_context(checkpoint, settings, fitting)
        self._yes_no_tokens = None
        if causal and task == "rerank":
            self._yes_no_tokens = self._find_yes_no_tokens()
        self._row_builder = RowBuilder(
            self._tokenizer,
            self._recipe,
            self._max_length,
            self._vocab_size,
            FRAMES.get((family, task)),
        )

    def describe(self) -> wire.Opened:
        return wire.Opened(self._memory.weight_bytes, self._max_length, None, Sampling())

    def load(self) -> Encoder:
        trusted, pooling = self._settings.trust_remote_code, self._recipe.pooling
        return Encoder(
            self._checkpoint, self._memory.float32, trusted, pooling, self._yes_no_tokens
        )

    def prepare(self, request: EncodeRequest) -> EmbedJob:
        if (request.dimensions or 0) > self._hidden_size:
            cause = f"is {request.dimensions}; this model has {self._hidden_size}"
            raise field_error("dimensions", cause)
        if request.truncate is None:
            request = replace(request, truncate=self._settings.truncate_inputs)
        return EmbedJob(request, self._row_builder.rows(request), self._recipe)

    def query(self, command: wire.Command) -> wire.Answer:
        """Answer Tokenize or Detokenize."""
        match command:
            case wire.Tokenize(content, add_special):
                if len(content) > _MAX_CHARACTERS:
                    cause = f"has over {_MAX_CHARACTERS} characters"
                    raise field_error("content", cause)
                tokens, _ = self._tokenizer.encode_plain(content, special=add_special)
                return wire.TokensResult(tokens, list(map(self._tokenizer.piece, tokens)))
            case wire.Detokenize(tokens):
                check_tokens(tokens, self._vocab_size, "tokens")
                return wire.TextResult(self._tokenizer.decode(tokens))
        raise unsupported(command)

    def _config_size(self, key: str) -> int:
        size = text_setting(self._checkpoint.config, key)
        if not size:
            raise broken(self._checkpoint.folder / "config.json", f"has no `{key}`")
        return size

    def _find_yes_no_tokens(self) -> tuple[int, int]:
        yes, no = map(self._tokenizer.find, ("yes", "no"))
        if yes is None or no is None:
            raise broken(self._checkpoint.folder / "tokenizer.json", "has no token for yes or no")
        return yes, no
