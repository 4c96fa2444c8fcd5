"""Opens a speech checkpoint, and checks requests against it, without its weights."""

from pathlib import Path

from mlx_audio.stt.models.whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE
from msgspec.structs import replace

from mlxserve.hub.checkpoint.memory import estimate_memory
from mlxserve.models.checkpoint import inspect
from mlxserve.protocol import wire
from mlxserve.protocol.errors import field_error, unsupported_by_model
from mlxserve.protocol.request import Sampling
from mlxserve.protocol.transcription import TranscriptionOptions
from mlxserve.settings.declared import Settings
from mlxserve.worker.task import unsupported
from mlxserve.worker.tasks.transcribe.models.base import GenericSpeechModel, SpeechModel
from mlxserve.worker.tasks.transcribe.models.voxtral import VoxtralRealtime
from mlxserve.worker.tasks.transcribe.models.whisper import Whisper

_ADAPTERS: dict[str, type[SpeechModel]] = {"whisper": Whisper, "voxtral_realtime": VoxtralRealtime}
_API_FIELDS = {"words": "timestamp_granularities", "translate": "translation"}


class TranscribeInputProcessor:
    """Validates options for one checkpoint, and loads its model when asked."""

    def __init__(self, path: str, settings: Settings, on_cpu: bool) -> None:
        checkpoint = inspect(Path(path), settings.trust_remote_code)
        self._memory = estimate_memory(checkpoint, settings, on_cpu)
        adapter = _ADAPTERS.get(checkpoint.family, GenericSpeechModel)
        self._model = adapter(checkpoint, settings.trust_remote_code)

    def describe(self) -> wire.Opened:
        return wire.Opened(
            weight_bytes=self._memory.weight_bytes,
            context_length=self._model.context_length,
            chat_template=None,
            sampling=Sampling(temperature=0),
            takes_token_ids=False,
            end_token=self._model.end_token,
        )

    def load(self) -> SpeechModel:
        self._model.load(self._memory.float32)
        return self._model

    def query(self, command: wire.Command) -> wire.Answer:
        """Answer CheckTranscription or Detokenize."""
        if isinstance(command, wire.CheckTranscription):
            return wire.Accepted(self._model.notices(self.validate(command.options)))
        if isinstance(command, wire.Detokenize):
            return wire.TextResult(self._model.detokenize(command.tokens))
        raise unsupported(command)

    def validate(self, options: TranscriptionOptions) -> TranscriptionOptions:
        """Refuse options that the model lacks, and return them as its decoder takes them."""
        for name in ("translate", "words", "prompt", "temperature"):
            if getattr(options, name) and name not in self._model.supported_options:
                raise unsupported_by_model(_API_FIELDS.get(name, name))
        if options.words_if_supported and "words" in self._model.supported_options:
            options = replace(options, words=True)
        if options.cuts_if_no_words and not options.words:
            options = replace(options, cuts=options.cuts_if_no_words)
        codes = self._codes("language", [options.language or ""])
        codes += self._codes("languages", options.languages)
        # A model that knows only one language has nothing to detect.
        if not codes and len(self._model.languages) == 1:
            codes = list(self._model.languages)
        keywords = [keyword.strip() for keyword in options.keywords if keyword.strip()]
        if len(set(codes)) == 1:
            return replace(options, language=codes[0], languages=[], keywords=keywords)
        return replace(options, language=None, languages=sorted(set(codes)), keywords=keywords)

    def _codes(self, field: str, languages: list[str]) -> list[str]:
        """The codes of languages that are given as en, en-US or English."""
        codes = []
        for language in languages:
            asked = language.strip().lower()
            if asked in ("", "auto"):
                continue
            code = TO_LANGUAGE_CODE.get(asked) or asked.replace("_", "-").partition("-")[0]
            known = self._model.languages or LANGUAGES
            if code not in known:
                raise field_error(
                    field,
                    f"names {language[:60]!r}, which this model does not know: "
                    f"leave it out, or give one of {', '.join(sorted(known))}",
                )
            codes.append(code)
        return codes
