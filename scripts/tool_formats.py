"""Report how many of a folder's chat templates have their own tool calls read back.

uv run scripts/tool_formats.py FOLDER

Each .jinja file renders replies, which are cut where the server would stop the model, and parsed
as it would. A template is read back if its calls come out exactly, alone, in parallel and after
text, and if a plain answer stays that answer. Each reply must parse the same when it is split.
The grammar of a required call is then given the template's own.
"""

import itertools
import json
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer as Vocabulary
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mlxserve.core.events import CallDelta, CallStarted, Delta
from mlxserve.core.request import ChatPrompt, Tool, Tools
from mlxserve.worker.generate.chat.detect.affixes import atoms, shared_start
from mlxserve.worker.generate.chat.detect.probe import ASKED, Call, TemplateProbe
from mlxserve.worker.generate.chat.formats import FORMATS
from mlxserve.worker.generate.chat.output.parser import Markup, OutputParser
from mlxserve.worker.generate.chat.prompt.capabilities import TemplateCapabilities
from mlxserve.worker.generate.chat.prompt.chat import ChatTemplate
from mlxserve.worker.generate.chat.prompt.history import definition
from mlxserve.worker.generate.sampling.grammar.matcher import GrammarCompiler
from mlxserve.worker.models.tokenizer import Tokenizer

# None of these is used in detecting a format.
PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "note": {"type": "string"},
    "stops": {"type": "array", "items": {"type": "number"}},
    "zip": {"type": "string"},
}
SCHEMA = {
    "type": "object",
    "properties": {key: value | {"description": key} for key, value in PROPERTIES.items()},
    "required": ["city"],
}
TOOLS = [
    Tool("", "get_weather", "Weather", SCHEMA),
    Tool("", "get_time", "Time", {"type": "object", "properties": {}, "required": []}),
]
ARGUMENTS = {"city": "São Paulo", "days": 3, "metric": True, "note": "a < b, {c}"}
ARGUMENTS |= {"stops": [1, 2.5], "zip": "007"}
CALLS: list[Call] = [("get_weather", ARGUMENTS), ("get_time", {})]
SPOKEN = "It is <b>warm</b> [1], to=you."
END = "<eos>"


class Reply(NamedTuple):
    """The text of a reply, and the markup that the server would expect in it."""

    text: str
    markup: Markup


def tokenizer_for(template: Path, folder: Path) -> Tokenizer:
    """A tokenizer of single bytes, with a special token for each tag that the template writes."""

    def load(specials: list[str]) -> Tokenizer:
        characters = {character: byte for byte, character in bytes_to_unicode().items()}
        vocabulary = Vocabulary(models.BPE(characters, []))
        vocabulary.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        vocabulary.decoder = decoders.ByteLevel()
        vocabulary.add_special_tokens(specials)
        wrapped = PreTrainedTokenizerFast(
            tokenizer_object=vocabulary, bos_token="<bos>", eos_token=END
        )
        wrapped.save_pretrained(folder)
        return Tokenizer(folder, False, str(template))

    probe = TemplateProbe(load([]))
    turns = [probe.message(role, "Turn") for role in ("user", "assistant", "user")]
    text = probe.render(turns) + probe.render(probe.exchange(), list(map(definition, TOOLS)))
    # Not every family's end of turn looks like a tag.
    odd_ends = re.findall(r"Turn(\[[^\s<A-Z]+)\n", text)
    return load(sorted({*re.findall(r"<[^<>\s=\"\[\]]+>|\[/?[A-Z_]+\]", text), *odd_ends}))


class Trial:
    """The checks on one template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        assert tokenizer.end_token is not None
        self.tokenizer = tokenizer
        self.capabilities = TemplateCapabilities(tokenizer, end_tokens=[tokenizer.end_token])

    def reply(self, calls: list[Call], text: str = "", choice: Any = "auto") -> Reply:
        """What the template writes for this turn, beyond the prompt and up to an end token."""
        probe, listed = self.capabilities, list(map(definition, TOOLS))
        spoken = probe.message("assistant", text)
        turns = (
            probe.exchange(calls, spoken)[:2] if calls else [probe.message("user", ASKED), spoken]
        )
        prompt = probe.render(turns[:1], listed, add_generation_prompt=True)
        whole = probe.render(turns, listed)
        prompt, whole = (rendering.partition(ASKED)[2] for rendering in (prompt, whole))
        start = shared_start(prompt, whole)
        header = atoms(prompt)[-1]
        if start != prompt and header.strip() and whole.startswith(header, len(start)):
            # The prompt had instructions before its header.
            start += header
        tokens = self.tokenizer.encode(whole.removeprefix(start))
        generated = itertools.takewhile(lambda token: token not in probe.end_tokens, tokens)
        request = ChatPrompt([], tools=Tools(TOOLS, choice))
        text, markup = (
            self.tokenizer.decode(list(generated)),
            ChatTemplate(probe).markup(request, start),
        )
        if markup.thinking and markup.thinking_open and markup.thinking.closer not in text:
            # The template takes a last answer for one that is still being written.
            text = markup.thinking.closer + text
        return Reply(text, markup)

    def writes_calls(self) -> bool:
        probe = self.capabilities
        return "Paulo" in probe.render(probe.exchange(CALLS[:1]), list(map(definition, TOOLS)))

    def misreading(self) -> str:
        """The first reply that is not read back, or "" if all are."""
        cases = [(CALLS[:1], ""), (CALLS[1:], ""), (CALLS, ""), (CALLS[:1], SPOKEN), ([], SPOKEN)]
        for number, (calls, text) in enumerate(cases):
            reply = self.reply(calls, text)
            written = [name in reply.text for name, _ in calls] + [text in reply.text]
            if number in (2, 3) and (not all(written) or is_reasoning(reply, text)):
                # This family makes one call at a time, or says nothing beside it.
                continue
            length = len(reply.text)
            splits = [[], range(length), random.Random(0).sample(range(length), length // 4)]
            if any(parse(reply, sorted(cuts)) != (text, calls) for cuts in splits):
                return repr(reply.text)
        return ""

    def grammar_refusal(self) -> str:
        """Where the grammar of a required call refuses the template's own, or "" if it does not."""
        reply = self.reply(CALLS, choice="required")
        if self.capabilities.format.single:
            reply = self.reply(CALLS[:1], choice="required")
        ends = self.capabilities.end_tokens
        matcher = GrammarCompiler(self.tokenizer, self.capabilities).make(
            reply.markup, None, None, ends
        )
        assert matcher

        def allows(token: int) -> bool:
            return matcher.mask is None or bool(matcher.mask[token // 8] >> token % 8 & 1)

        tokens = [*self.tokenizer.encode(reply.text.rstrip()), min(ends)]
        for count, token in enumerate(tokens, start=1):
            # A marker may also be spelled in bytes.
            for piece in [token] if allows(token) else self.tokenizer.piece(token):
                if not allows(piece):
                    return repr(self.tokenizer.decode(tokens[:count])[-50:])
                matcher.accept(piece)
        return ""


def is_reasoning(reply: Reply, text: str) -> bool:
    """Whether the template wrote this text as reasoning, as gpt-oss's does beside a call."""
    thinking = reply.markup.thinking
    return bool(text and thinking and thinking.opener + text + thinking.closer in reply.text)


def parse(reply: Reply, cuts: list[int]) -> tuple[str, list[Call]]:
    """A reply's text and calls, when it arrives in pieces that end at `cuts`."""
    parser, text, calls = OutputParser(reply.markup), "", []
    pieces = [reply.text[start:end] for start, end in itertools.pairwise([0, *cuts, None])]
    events = [event for piece in pieces for event in parser.feed(piece)]
    for event in events + parser.feed("", final=True):
        if isinstance(event, Delta):
            text += event.text
        elif isinstance(event, CallStarted):
            calls.append([event.name, ""])
        elif isinstance(event, CallDelta):
            calls[-1][1] += event.text
    return text.strip(), [(name, json.loads(arguments)) for name, arguments in calls]


def main(folder: Path) -> None:
    names = {id(format): name for name, format in FORMATS.items()}
    counts: Counter[str] = Counter()
    for template in sorted(folder.glob("*.jinja")):
        with tempfile.TemporaryDirectory() as scratch:
            trial = Trial(tokenizer_for(template, Path(scratch)))
        counts["templates"] += 1
        if not trial.writes_calls():
            print(f"{template.stem}: writes no calls")
            continue
        format = trial.capabilities.format
        kind = names.get(id(format), "derived")
        misreading = trial.misreading()
        refusal = "" if misreading else trial.grammar_refusal()
        counts["write calls"] += 1
        counts["are read back"] += not misreading
        counts["also fit the grammar"] += not misreading and not refusal
        verdict = f"MISREAD {misreading}" if misreading else "read back"
        print(
            f"{template.stem}: {kind}, {verdict}"
            + f"; the grammar stops at {refusal}" * bool(refusal)
        )
    print(", ".join(f"{count} {what}" for what, count in counts.items()))


if __name__ == "__main__":
    if len(sys.argv) != 2 or not any(Path(sys.argv[1]).glob("*.jinja")):
        sys.exit("usage: tool_formats.py FOLDER, a folder of .jinja files")
    main(Path(sys.argv[1]))
