"""Turns any kind of prompt into the tokens that the engine runs."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from mlxserve.chat.output.parser import Markup
from mlxserve.chat.prompt import reasoning
from mlxserve.chat.prompt.capabilities import TemplateCapabilities
from mlxserve.chat.prompt.chat import ChatTemplate
from mlxserve.chat.prompt.clips import expand_media
from mlxserve.chat.prompt.escape import MARK, ControlTokenEscaper
from mlxserve.chat.prompt.infill import infill_tokens
from mlxserve.chat.prompt.placing import MediaPlacer
from mlxserve.hub.checkpoint.description import Checkpoint
from mlxserve.hub.checkpoint.memory import usable_context
from mlxserve.hub.checkpoint.model_config import text_setting
from mlxserve.models.placement import Placement
from mlxserve.models.processor import Processor
from mlxserve.models.tokenizer import LONGEST_TOKEN, Tokenizer, check_tokens
from mlxserve.protocol.errors import Fault, ServeError, describe, field_error
from mlxserve.protocol.parts import Media, Part
from mlxserve.protocol.request import ChatPrompt, Message, Prompt, TextPrompt, TokenPrompt
from mlxserve.settings.declared import Settings
from mlxserve.system.input_queue import yield_point

log = logging.getLogger(__name__)

# Up to this many characters are counted for /tokenize, however short the context.
_ALWAYS_TOKENIZED = 2**21
# Up to this many are tokenized even if the prompt is too long, for an exact count in the error.
_COUNTED_EXACTLY = 2**18
_SLICE_CHARACTERS = 2**14
# The most tokens that cutting a text in two is taken to add.
_TOKENS_PER_CUT = 8


@dataclass(frozen=True)
class PreparedPrompt:
    """A tokenized prompt, and what is needed to generate and parse its reply."""

    tokens: list[int]
    # Where messages end, which are the best positions for snapshots.
    boundaries: list[int]
    end_tokens: frozenset[int]
    # Whether the reply opens a text of its own, or continues the prompt's.
    opens_text: bool
    media: list[Placement]
    markup: Markup
    thinking_budget: int | None


class PromptBuilder:
    """Renders, tokenizes and checks one model's prompts."""

    def __init__(
        self, checkpoint: Checkpoint, settings: Settings, fitting_context: int | None = None
    ) -> None:
        """`fitting_context` is the longest context that there is memory for."""
        self.tokenizer = tokenizer = Tokenizer(
            checkpoint.folder, settings.trust_remote_code, settings.chat_template
        )
        self._vocab_size = text_setting(checkpoint.config, "vocab_size") or tokenizer.size
        self._end_tokens = checkpoint.end_tokens
        if tokenizer.end_token is not None:
            self._end_tokens |= {tokenizer.end_token}
        wanted = usable_context(checkpoint, settings)
        self.context_length = usable_context(checkpoint, settings, fitting_context)
        self._length_advice = ""
        if wanted != checkpoint.context_length:
            self._length_advice = " or raise --context-length"
        if self.context_length < wanted:
            self._length_advice = " or raise --memory-limit"
        self.capabilities = TemplateCapabilities(tokenizer, settings.tool_format, self._end_tokens)
        self._template = ChatTemplate(self.capabilities)
        self.processor: Processor | None = None
        self.unsupported_inputs = dict(checkpoint.unsupported_inputs)
        if settings.hostfile:
            self.unsupported_inputs |= dict.fromkeys(
                ("image", "audio"), "it is sharded, and so takes only text"
            )
        kinds = {"image", "audio"} - self.unsupported_inputs.keys()
        if kinds:
            self._open_processor(checkpoint, settings.trust_remote_code, kinds)
        controls = tokenizer.control_strings
        if self.processor:
            controls |= {tokenizer.piece(token).decode() for token in self.processor.placeholders}
            controls |= set(self.processor.markers.values())
        self._escaper = ControlTokenEscaper(controls)

    def _open_processor(self, checkpoint: Checkpoint, trusted: bool, kinds: set[str]) -> None:
        """Load the media processor, and record each kind that it fails on as unsupported."""
        for kind in sorted(kinds):
            try:
                processor = self.processor or Processor(checkpoint, trusted)
                processor.detect_markers(kind, self.capabilities.part_markers)
                self.processor = processor
            except Exception as error:
                log.debug("the processor failed", exc_info=True)
                self.unsupported_inputs[kind] = (
                    f"its processor does not work here ({describe(error, 200)})"
                )

    @property
    def markers(self) -> dict[str, str]:
        """The marker for each kind of media, in a prompt that a caller has templated."""
        if self.processor is None:
            return {}
        markers = self.processor.markers
        if "image" not in markers or "video" in markers:
            return markers
        # A video is shown as pictures.
        return markers | {"video": self.capabilities.part_markers.get("video") or markers["image"]}

    def render(self, prompt: ChatPrompt) -> tuple[str, list[Media]]:
        """Apply the chat template. Returns the escaped text, and its media parts in order."""
        if self.processor is None:
            return self._template.render(self._escaper.prompt(prompt), {})
        messages = [replace(message, parts=self._expanded(message)) for message in prompt.messages]
        escaped = self._escaper.prompt(replace(prompt, messages=messages))
        return self._template.render(escaped, self.processor.markers)

    def _expanded(self, message: Message) -> list[Part]:
        processor = self.processor
        assert processor
        return expand_media(message.parts, processor.smolvlm_video, processor.writes_timestamps)

    def media_messages(self, prompt: ChatPrompt) -> list[int]:
        """For each placement of a chat that has media, the index of its message."""
        return [
            index
            for index, message in enumerate(prompt.messages)
            for part in self._expanded(message)
            if isinstance(part, Media)
        ]

    def prepare(self, prompt: Prompt, attachments: Mapping[bytes, bytes]) -> PreparedPrompt:
        """Tokenize a prompt, and check that it fits. `attachments` holds media, by digest."""
        yield_point()
        end_tokens = self._end_tokens
        media: list[Placement] = []
        markup, budget = Markup(), None
        if isinstance(prompt, TextPrompt):
            self.check_size(prompt.text + (prompt.suffix or ""), "prompt")
        match prompt:
            case ChatPrompt():
                text, media_parts = self.render(prompt)
                self.check_fits(text.replace(MARK, ""), "messages")
                if media_parts and self.processor:
                    placer = MediaPlacer(self.processor, self.tokenizer, attachments)
                    tokens, media = placer.in_text(text, media_parts)
                else:
                    tokens = self.tokenizer.encode_apart(text.split(MARK))
                markup = self._template.markup(prompt, text)
                budget = reasoning.budget(prompt.reasoning, self.capabilities)
                end_tokens = self.capabilities.end_tokens
            case TextPrompt() if prompt.suffix or prompt.files is not None:
                tokens, endings = infill_tokens(prompt, self.tokenizer, self.context_length)
                end_tokens |= endings
            case TextPrompt(text):
                self.check_fits(text, "prompt")
                tokens = self._encode_raw(text)
            case TokenPrompt():
                tokens = prompt.tokens
        if not isinstance(prompt, ChatPrompt) and prompt.media is not None and self.processor:
            self._check(tokens, "prompt", [])
            placer = MediaPlacer(self.processor, self.tokenizer, attachments)
            tokens, media = placer.in_tokens(tokens, prompt.media, self.markers)
        self._check(tokens, "messages" if isinstance(prompt, ChatPrompt) else "prompt", media)
        opens_text = isinstance(prompt, ChatPrompt) and not prompt.continues
        boundaries = self._message_boundaries(tokens)
        return PreparedPrompt(tokens, boundaries, end_tokens, opens_text, media, markup, budget)

    def check_size(self, text: str, field: str) -> None:
        """Refuse a text that cannot fit, before it is tokenized.

        Tokenizing takes a hundred times a text's memory, and holds up every other prompt.
        """
        if len(text) > max(self.context_length * LONGEST_TOKEN, _ALWAYS_TOKENIZED):
            raise self._too_long(len(text) // LONGEST_TOKEN, field, self._length_advice)

    def check_fits(self, text: str, field: str) -> None:
        """Refuse a long prompt as soon as its first slices fill the context.

        One that fits, going by those slices, is left to be tokenized whole.
        """
        self.check_size(text, field)
        if len(text) <= max(self.context_length, _COUNTED_EXACTLY):
            return
        count = 0
        for end in range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS):
            yield_point()
            count += len(self.tokenizer.encode(text[end - _SLICE_CHARACTERS : end]))
            estimate = count * len(text) // end
            if estimate < self.context_length:
                return
            if count - end // _SLICE_CHARACTERS * _TOKENS_PER_CUT >= self.context_length:
                raise self._too_long(estimate, field, self._length_advice)

    def _too_long(self, count: int, field: str, advice: str) -> ServeError:
        """The context-length error.

        Agents match its exact words to know when to compact: Anthropic's first, then OpenAI's.
        """
        return ServeError(
            f"prompt is too long: {count} tokens > {self.context_length - 1} maximum. This model's "
            f"maximum context length is {self.context_length} tokens, reply included: "
            f"shorten it{advice}",
            Fault.CONTEXT_EXCEEDED,
            field,
        )

    def check_tokens(self, tokens: list[int], field: str) -> None:
        check_tokens(tokens, self._vocab_size, field)

    def _encode_raw(self, text: str) -> list[int]:
        tokens = self.tokenizer.encode(text, add_special=True)
        # Text that was already templated brings its own start token.
        start = [self.tokenizer.start_token]
        doubled = tokens[:2] == start * 2 and self.tokenizer.encode("", True)[:1] == start
        return tokens[1:] if doubled else tokens

    def _check(self, tokens: list[int], field: str, media: list[Placement]) -> None:
        if not tokens:
            raise field_error(field, "comes to no tokens at all")
        if len(tokens) >= self.context_length:
            advice = self._length_advice
            taken = sum(placement.end - placement.start for placement in media)
            if taken:
                advice += f". Media takes {taken} of them: lower `max_frames`, or use low `detail`"
            raise self._too_long(len(tokens), field, advice)
        self.check_tokens(tokens, field)

    def _message_boundaries(self, tokens: list[int]) -> list[int]:
        """Where messages end: after a control token that follows more than a role's name."""
        control = self.tokenizer.control_tokens | self._end_tokens
        ends = [index + 1 for index, token in enumerate(tokens) if token in control]
        return [end for start, end in zip([0, *ends], ends, strict=False) if end - start > 3]
