"""Records what a drafter in the engine proposes, to hold it against mlx-vlm's own loop."""

import mlx.core as mx

from tests.support import drafters


def verify_whole_drafts(rig):
    """Have no draft cut short. A drafter with random weights is never sure."""
    rig.runner.drafter._by_confidence.cut = lambda sequence, tokens, confidences: tokens


def record_rounds(rig, answers=None):
    """A list that gains each row's tokens, drafts and draft logits in every round.

    With `answers`, the target is given drafts of which each row accepts another number.
    """
    drafter, rounds, logits = rig.runner.drafter, [], []
    draw, run = drafter._draw, drafter._run

    def recording_draw(own, draws):
        logits.append(own)
        return draw(own, draws)

    def recording_run(rows, count):
        logits.clear()
        drafts, confidences = run(rows, count)
        for row, sequence in enumerate(rows):
            own = [
                (values[row], ids if ids is None or ids.ndim == 1 else ids[row])
                for values, ids in logits
            ]
            rounds.append((list(sequence.tokens), drafts[row], own))
            if answers:
                right = min((row + len(rounds)) % 3, count)
                known = answers[sequence.prompt_length][sequence.num_generated :]
                drafts[row] = known[:right] + drafts[row][right:]
        return drafts, confidences

    drafter._draw, drafter._run = recording_draw, recording_run
    verify_whole_drafts(rig)
    return rounds


def largest_error(name, target, rounds):
    errors = []
    for known, drafts, logits in rounds:
        expected = drafters.library_logits(name, target, known, drafts)
        for (values, ids), theirs in zip(logits, expected, strict=True):
            theirs = theirs if len(theirs) == len(values) else theirs[ids]
            errors.append(mx.abs(values - theirs).max().item())
    return max(errors)
