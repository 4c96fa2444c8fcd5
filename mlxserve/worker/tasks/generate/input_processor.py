"""Opens a generation checkpoint, and turns requests into sequences. None of it needs weights."""

import logging
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from mlxserve.chat.prompt.builder import PromptBuilder
from mlxserve.chat.prompt.escape import MARK
from mlxserve.chat.prompt.thinning import thin_clips
from mlxserve.engine.distributed.split import plan
from mlxserve.engine.sampling.grammar.matcher import GrammarCompiler
from mlxserve.hub.checkpoint.files import shown
from mlxserve.hub.checkpoint.memory import estimate_memory
from mlxserve.models.checkpoint import inspect
from mlxserve.protocol import wire
from mlxserve.protocol.errors import Fault, ServeError
from mlxserve.protocol.parts import VisionSpec
from mlxserve.protocol.request import ChatPrompt, Request
from mlxserve.protocol.tuning import Tuning, default_choices
from mlxserve.settings.declared import Settings
from mlxserve.settings.units import format_size
from mlxserve.worker.task import unsupported
from mlxserve.worker.tasks.generate.adapters import AdapterFinder, open_own_adapter
from mlxserve.worker.tasks.generate.drafting import open_drafter
from mlxserve.worker.tasks.generate.generation_config import read_generation_config
from mlxserve.worker.tasks.generate.output_processor import OutputProcessor

log = logging.getLogger(__name__)


class InputProcessor:
    """Validates and tokenizes requests for one checkpoint, and estimates the memory it needs."""

    def __init__(
        self, path: str, settings: Settings, on_cpu: bool, tuning: Tuning | None = None
    ) -> None:
        self.settings = settings
        self.checkpoint = checkpoint = inspect(Path(path), settings.trust_remote_code, "chat")
        if checkpoint.unsupported:
            file = shown(checkpoint.folder / "config.json")
            message = f"{file}: this model cannot run, since {checkpoint.unsupported}"
            raise ServeError(message, Fault.UNSUPPORTED, "model")
        own_adapter = open_own_adapter(checkpoint, settings)
        # An adapter that replaces some of the model's weights.
        self.fine_tune = own_adapter if own_adapter and not own_adapter.shares_weights else None
        self.split = plan(checkpoint, settings) if settings.hostfile else None
        shares = (self.split.weight_share, self.split.cache_share) if self.split else (1, 1)
        self.memory = estimate_memory(checkpoint, settings, on_cpu, *shares)
        self.float32 = self.memory.float32
        self.drafter = open_drafter(checkpoint, self.memory, settings)
        if self.drafter:
            self.memory = self.drafter.added_to(self.memory)
        if self.fine_tune:
            self.memory = self.memory.plus(self.fine_tune.weight_bytes)
        self.choices = default_choices(settings)
        if tuning and self.choices is not None:
            self._take_tuning(tuning)
        self.adapters = AdapterFinder(checkpoint, settings, self.memory, own_adapter)
        fitting = self.memory.fitting_context(settings.memory_bytes)
        self._builder = PromptBuilder(checkpoint, settings, fitting)
        self._sampling = checkpoint.sampling
        self._generation_config = read_generation_config(checkpoint.folder)
        self._grammars = GrammarCompiler(self._builder.tokenizer, self._builder.capabilities)
        self.tokenizer = self._builder.tokenizer
        self.processor = self._builder.processor
        self.needs_mlx_vlm = self.processor is not None or not checkpoint.is_in_mlx_lm

    def _take_tuning(self, tuning: Tuning) -> None:
        """Set aside the memory that a tuning's choices add, as if it were weights."""
        tuned = self.memory.plus(tuning.extra_bytes)
        if tuning.extra_bytes and tuned.load_bytes > self.settings.memory_bytes:
            size = format_size(tuning.extra_bytes)
            log.warning("The model's tuning is ignored: --memory-limit lacks the %s it needs", size)
        else:
            self.memory, self.choices = tuned, tuning.choices

    def describe(self) -> wire.Opened:
        return wire.Opened(
            weight_bytes=self.memory.weight_bytes,
            context_length=self._builder.context_length,
            chat_template=self._builder.tokenizer.template,
            sampling=self._sampling,
            unsupported_inputs=self._builder.unsupported_inputs,
            vision_spec=self.processor.vision_spec if self.processor else VisionSpec(),
            markers=self._builder.markers,
        )

    def prepare(self, request: Request, attachments: Mapping[bytes, bytes]) -> OutputProcessor:
        """Tokenize a request's prompts, compile its grammar, and make its sequences."""
        adapter = self.adapters.find(request.adapter)
        thinned = [thin_clips(prompt, self._builder) for prompt in request.prompts]
        request = replace(request, prompts=thinned)
        prompts = [self._builder.prepare(prompt, attachments) for prompt in request.prompts]
        temperature = request.sampling.get("temperature", self._sampling.temperature)
        request = self._generation_config.apply(request, temperature)
        return OutputProcessor(
            request, prompts, self._builder, self._grammars, self._sampling, adapter
        )

    def check_tokens(self, tokens: list[int], field: str) -> None:
        """Refuse token ids that the model has no embedding for."""
        self._builder.check_tokens(tokens, field)

    def query(self, command: wire.Command) -> wire.Answer:
        """Answer Render, Tokenize or Detokenize."""
        tokenizer = self._builder.tokenizer
        match command:
            case wire.Render(Request(prompts=[ChatPrompt() as prompt])):
                thinned = thin_clips(prompt, self._builder)
                assert isinstance(thinned, ChatPrompt)
                text, _ = self._builder.render(thinned)
                return wire.TextResult(text.replace(MARK, ""))
            case wire.Tokenize(content, add_special):
                self._builder.check_size(content, "content")
                tokens = tokenizer.encode(content, add_special)
                return wire.TokensResult(tokens, [tokenizer.piece(token) for token in tokens])
            case wire.Detokenize(tokens):
                self.check_tokens(tokens, "tokens")
                return wire.TextResult(tokenizer.decode(tokens))
        raise unsupported(command)
