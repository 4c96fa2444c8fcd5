"""Builds one family's checkpoint, verifies it, and says how mlxserve serves it."""

import contextlib
import tempfile
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx_lm.utils
import mlx_vlm.utils
from mlx_lm.generate import generate_step
from mlx_vlm.generate.ar import generate_step as vlm_step
from transformers import AutoTokenizer

from mlxserve.engine import limits
from mlxserve.hub.checkpoint.detect import UNSUPPORTED_MEDIA
from mlxserve.hub.checkpoint.inspect import inspect_checkpoint
from mlxserve.hub.checkpoint.support import why_unsupported
from mlxserve.protocol.errors import describe
from mlxserve.protocol.verification import CheckResult
from mlxserve.settings.declared import Settings
from mlxserve.worker.device import Device
from mlxserve.worker.jobs.verify import prompts, verifier
from mlxserve.worker.jobs.verify.reference import picture_inputs
from scripts.sweep.build import build, generates_text, marker
from scripts.sweep.table import Outcome
from scripts.sweep.towers import shrunk

# Fewer and shorter prompts than `verify` has. The long one still gets a group of its own.
_SHORT_TOKENS, _LONG_TOKENS, _GROUP_SLACK = (11, 37), 160, 32
_REPLY_TOKENS = 5


def try_family(family):
    """The family's outcome, or None if it is no language model."""
    with tempfile.TemporaryDirectory() as scratch, _cheaply():
        folder = Path(scratch, family.name)
        try:
            if not generates_text(family):
                return None
            with shrunk(family):
                outcome = _build_and_verify(family, folder)
        # A module of mlx-lm's exits when a package that it needs is missing.
        except (Exception, SystemExit) as error:
            outcome = Outcome("untried", note=f"No tiny checkpoint runs: {describe(error)}")
    return outcome._replace(note=outcome.note.replace(f"{folder}/", ""))


@contextlib.contextmanager
def _cheaply():
    # On a CPU, each compiled function would cost a run of the C++ compiler.
    mx.disable_compile()
    try:
        with (
            mock.patch.object(limits, "GROUP_SLACK", _GROUP_SLACK),
            mock.patch.multiple(prompts, _SHORT_TOKENS=_SHORT_TOKENS, _LONG_TOKENS=_LONG_TOKENS),
            mock.patch.object(verifier, "BRIEF_REPLY_TOKENS", _REPLY_TOKENS),
            # In float32 nothing needs the wider tolerance that noise would earn.
            mock.patch.object(verifier, "measure_noise", return_value=0.0),
        ):
            yield
    finally:
        mx.enable_compile()


def _build_and_verify(family, folder):
    """Raises if there is no checkpoint that the library itself can run."""
    if reason := why_unsupported("chat", family.name, {}, None):
        return Outcome("refused", note=reason)
    build(family, folder)
    checkpoint = inspect_checkpoint(folder)
    refusal = checkpoint.why_unloadable or checkpoint.why_untrusted(trust_remote_code=False)
    if refusal:
        return Outcome("refused", note=refusal)
    _run_in_library(family, folder)
    try:
        report = verifier.verify(str(folder), Settings(dtype="float32"), Device(mx), brief=True)
    except Exception as error:
        return Outcome("wrong", note=f"It is admitted, and does not load: {describe(error)}")
    picture = next(check for check in report.checks if check.name == "picture")
    if picture.status == "failed" and (cause := _picture_failure(family, folder)):
        skipped = CheckResult("picture", "skipped", f"mlx-vlm fails on them too ({cause})")
        report.checks[report.checks.index(picture)] = picture = skipped
    return _judge(family, report, picture)


def _picture_failure(family, folder):
    """Why the library cannot embed a picture with this checkpoint, or None if it can."""
    try:
        inputs = picture_inputs(folder, False, marker(family), prompts.picture())
        tokens, pixels = inputs.pop("input_ids"), inputs.pop("pixel_values", None)
        inputs["mask"] = inputs.pop("attention_mask", None)
        mlx_vlm.utils.load_model(folder).get_input_embeddings(tokens, pixels, **inputs)
    except Exception as error:
        return describe(error)
    return None


def _run_in_library(family, folder):
    AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokens = mx.array([[1, 2, 3, 4]])
    if family.library == "mlx-lm":
        list(generate_step(tokens[0], mlx_lm.utils.load_model(folder)[0], max_tokens=1))
    else:
        model = mlx_vlm.utils.load_model(folder)
        list(vlm_step(tokens, model, None, None, max_tokens=1, prefill_step_size=2))


def _judge(family, report, picture):
    if failed := [check for check in report.checks if check.status == "failed"]:
        causes = (
            f"{check.name}: {check.detail if check.error is None else f'off by {check.error:.2g}'}"
            for check in failed
        )
        return Outcome("wrong", note="; ".join(causes))
    if report.library != family.library:
        return Outcome("untried", note=f"It took no pictures, so mlx-lm ran it: {picture.detail}")
    unbatched_because, unmixed_because = map(report.fast_paths.get, ("batching", "mixed_steps"))
    notes = [unbatched_because]
    if unmixed_because and not unbatched_because:
        notes.append(f"Prefill has passes of its own: {unmixed_because}")
    if not family.has_tower:
        pictures = ""
    elif picture.status == "passed":
        pictures = "yes"
    elif picture.detail == UNSUPPORTED_MEDIA:
        pictures = "refused"
    else:
        pictures = "untried"
        notes.append(f"Pictures: {picture.detail}")
    status = "alone" if unbatched_because else "batched"
    return Outcome(status, pictures, ". ".join(filter(None, notes)))
