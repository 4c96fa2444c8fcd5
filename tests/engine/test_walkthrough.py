"""The step that docs/engine-step.md walks through, run on real weights."""

import itertools
import re
from pathlib import Path
from xml.etree import ElementTree

from mlxserve.engine.spec_decode.policy import PLAIN, DraftPlan
from mlxserve.models.checkpoint import inspect
from mlxserve.models.text import TextModel
from mlxserve.models.tokenizer import Tokenizer
from tests.support.engine import Rig, count_passes

DOCS = Path(__file__).parents[2] / "docs"
PROMPTS = {
    "A": "Geography quiz. The capital of France is",
    "B": "def add(a, b): return a + b\ndef sub(a, b",
    "C": "Geography quiz. The longest river in Egypt is the",
}


def run_the_step(folder, monkeypatch):
    """Each sequence's facts, as the page's tables name them, and the shapes of the pass."""
    tokenizer = Tokenizer(folder, False)
    model = TextModel(inspect(folder, False), True, False)
    rig = Rig(folder, model=model, widths=(4,), clock=itertools.count(0, 0.001).__next__)
    engine = rig.engine

    def add(name):
        return rig.add(tokenizer.encode(PROMPTS[name]), max_tokens=20, temperature=0)

    def spelled(tokens):
        return [tokenizer.decode([token]).strip() for token in tokens]

    # The policy goes by measured times. Here B gets three drafts, and A none.
    a, b = add("A"), add("B")
    rig.speculator.choose = lambda rows, _: DraftPlan.even([b], rig.speculator.ngram, 4)
    rig.step_until(b, 1)
    c = add("C")

    passes, steps, outputs = count_passes(model, monkeypatch), [], []
    schedule, execute = engine.scheduler.schedule, rig.runner.execute

    def recording_schedule(*arguments):
        step = schedule(*arguments)
        steps.append((step, [sequence.num_computed for sequence in (a, b, c)]))
        return step

    def recording_execute(*arguments):
        outputs.append(execute(*arguments))
        return outputs[-1]

    monkeypatch.setattr(engine.scheduler, "schedule", recording_schedule)
    monkeypatch.setattr(rig.runner, "execute", recording_execute)
    lengths = [len(sequence.tokens) for sequence in (a, b, c)]
    sampled = engine.step().sampled
    ((step, computed),), (output,) = steps, outputs
    assert step.admitted == [c] and not step.preempted and step.drafts is not PLAIN

    fed = iter(output.tokens.tolist())
    facts = {}
    for name, sequence, length, start in zip("ABC", (a, b, c), lengths, computed, strict=True):
        count = step.num_scheduled_tokens[sequence]
        facts[name] = {
            "Tokens before": length,
            "In the KV cache before": start,
            "Scheduled": count,
            "Fed": spelled(itertools.islice(fed, count)),
            "Positions": f"{start} to {start + count - 1}" if count > 1 else start,
            "New tokens": spelled(one.token for one in sampled if one.sequence is sequence),
            "Tokens after": len(sequence.tokens),
            "In the KV cache after": rig.runner.caches.length(sequence.id),
        }
    return facts, passes, output.logits.shape


def as_cell(value):
    if isinstance(value, list):
        return " ".join(f"`{token}`" for token in value)
    return str(value)


def test_the_page_and_its_picture_show_what_the_engine_does(smollm, monkeypatch):
    facts, passes, logits_shape = run_the_step(smollm, monkeypatch)
    page = (DOCS / "engine-step.md").read_text()
    for prompt in PROMPTS.values():
        assert prompt.replace("\n", "\\n") in page
    for label in facts["A"]:
        cells = [as_cell(facts[name][label]) for name in "ABC"]
        assert f"| {label} | {' | '.join(cells)} |" in page
    assert passes == [[facts[name]["Scheduled"] for name in "ABC"]]
    assert f"`{list(logits_shape)}`" in page

    picture = ElementTree.parse(DOCS / "engine-step.svg")
    for label, group in (("Fed", "fed"), ("New tokens", "new")):
        drawn = [text.text for text in picture.findall(f".//*[@id='{group}']/*")]
        assert drawn == [token for name in "ABC" for token in facts[name][label]]


def test_the_page_names_only_code_that_exists():
    page = (DOCS / "engine-step.md").read_text()
    links = re.findall(r"\[`([\w.]+)`\]\((\.\./[^)]+)\)", page)
    assert links
    for name, path in links:
        source = (DOCS / path).read_text()
        for part in name.split("."):
            assert re.search(rf"\b(class|def) {part}\b", source), name
