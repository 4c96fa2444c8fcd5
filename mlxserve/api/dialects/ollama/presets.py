"""Ollama's /api/create and /api/copy, which make a preset."""

from typing import Any

import msgspec
from starlette.responses import Response

from mlxserve.api.dialects.content import role
from mlxserve.api.dialects.ollama.messages import OllamaMessage
from mlxserve.api.dialects.ollama.models import PARAMETERS, ShowBody
from mlxserve.api.dialects.options import unsupported
from mlxserve.api.manage.presets import editor_for
from mlxserve.api.manage.rights import managers_only
from mlxserve.api.server.handlers import guarded_by
from mlxserve.api.server.http import HttpCall, json_response
from mlxserve.protocol.errors import field_error
from mlxserve.protocol.notices import notify
from mlxserve.protocol.request import NO_LIMIT
from mlxserve.router.router import Router
from mlxserve.settings.declared import flag_name
from mlxserve.settings.presets import preset_name
from mlxserve.settings.sources import parse_value

_MANAGERS_ONLY = managers_only("to make a preset, add [presets.NAME] to the settings file, or")
# How Ollama loads a model. A request's are ignored too.
_LOADING = {
    *("num_ctx", "num_keep", "num_batch", "num_gpu", "num_thread", "main_gpu", "numa"),
    *("use_mmap", "use_mlock", "low_vram", "f16_kv"),
}
# Samplers that mlxserve lacks, with the value that turns each off. Many Modelfiles spell that out.
_OFF = {"mirostat": 0, "tfs_z": 1}
# These do nothing while mirostat is off, or in today's Ollama.
_IDLE = {"mirostat_eta", "mirostat_tau", "penalize_newline"}
_REFUSED = {
    "modelfile": ": send `from`, `system` and `parameters`, as Ollama has since 0.5.5",
    "files": ": put a checkpoint in the models folder, and name it in `from`",
    "adapters": ": give the model an adapter in the settings file, and name MODEL:FOLDER in `from`",
    "quantize": ": use `mlxserve convert`",
    "template": ": remove the Modelfile's TEMPLATE, since a preset has its model's chat template",
    "renderer": ": a preset has its model's chat template",
    "parser": ": a preset has its model's chat template",
}


class CreateBody(ShowBody, kw_only=True):
    """The body of /api/create."""

    source: str | None = msgspec.field(name="from", default=None)
    system: str | None = None
    parameters: dict[str, Any] | None = None
    messages: list[OllamaMessage] | None = None
    # These are refused, unless they are empty.
    modelfile: Any = None
    files: Any = None
    adapters: Any = None
    quantize: Any = None
    template: Any = None
    renderer: Any = None
    parser: Any = None

    def settings(self) -> dict[str, Any]:
        """What it sets, by the names of the settings."""
        for field, advice in _REFUSED.items():
            if getattr(self, field):
                raise unsupported(field, advice)
        return self._prompt_settings() | self._parameter_settings()

    def _prompt_settings(self) -> dict[str, Any]:
        """The system prompt, with any system messages in it, and the other messages."""
        system = [self.system] if self.system else []
        examples = []
        for index, message in enumerate(self.messages or ()):
            where, text = f"messages[{index}]", message.content or ""
            speaker = role(message.role, where)
            if message.images or message.tool_calls or speaker == "tool":
                raise unsupported(where, ": a preset's messages have only text, and no tools")
            if speaker in ("user", "assistant"):
                examples.append({"role": speaker, "content": text})
            # The `/save` of `ollama run` sends the system prompt in both places.
            elif text not in system:
                system.append(text)
        values = {"system_prompt": "\n\n".join(system), "example_messages": examples}
        return {name: value for name, value in values.items() if value}

    def _parameter_settings(self) -> dict[str, Any]:
        values = {}
        for key, value in (self.parameters or {}).items():
            field = f"parameters.{key[:100]}"
            if value is None or key in _IDLE or value == _OFF.get(key):
                continue
            if key in _LOADING:
                notify(f"`{field}` is ignored: a preset shares its model's worker", field)
                continue
            if key not in PARAMETERS:
                raise unsupported(field, f": a preset can have {', '.join(PARAMETERS)}")
            if key == "num_predict" and value in (-2, -1, 0):
                value = NO_LIMIT
            if key == "top_k" and value == -1:
                value = 0
            values[PARAMETERS[key]] = parse_value(PARAMETERS[key], value, f"`{field}`")
        return values


class CopyBody(msgspec.Struct):
    """The body of /api/copy."""

    source: str
    destination: str


@guarded_by(_MANAGERS_ONLY)
async def create(router: Router, call: HttpCall, body: CreateBody) -> Response:
    """Make a preset from a model or another preset. It replaces a preset of that name."""
    name = preset_name(body.model or body.name or "", "model")
    settings = body.settings()
    if not body.source:
        raise field_error("from", "is required: the model to make a preset of")
    for setting in sorted(settings.keys() & router.config.given.keys()):
        notify(f"the server's {flag_name(setting)} overrides the preset's value")
    source = await router.registry.find(body.source, exact=True)
    model = source.parent if source.preset and source.parent else source
    if settings.get("max_tokens") == NO_LIMIT and not model.settings(router.config).max_tokens:
        # There is no limit of its model's to override.
        settings["max_tokens"] = None
    await editor_for(router, call).write(name, source, settings, "replace")
    # One line is a whole reply and a whole stream alike.
    return json_response({"status": "success"})


@guarded_by(_MANAGERS_ONLY)
async def copy(router: Router, call: HttpCall, body: CopyBody) -> Response:
    """Give a model or a preset a second name, as a preset. No weights are copied."""
    name = preset_name(body.destination, "destination")
    if not body.source:
        raise field_error("source", "is empty")
    source = await router.registry.find(body.source, exact=True)
    await editor_for(router, call).write(name, source, {}, "replace")
    return Response()
