"""Records what a drafter in the engine proposes, to hold it against mlx-vlm's own loop."""

import mlx.core as mx

from tests.support import drafters


def record_rounds(rig, answers=None):
    """A list that gains each row's tokens, drafts and draft logits in every round.

    With `answers`, the target is given drafts of which each row accepts another number.
    """
    drafter, rounds, logits = rig.runner.drafter, [], []
    draw, propose = drafter._draw, drafter.propose

    def recording_draw(own, draws):
        logits.append(own)
        return draw(own, draws)

    def recording_propose(rows, count):
        logits.clear()
        drafts = propose(rows, count).tolist()
        for row, sequence in enumerate(rows):
            own = [
                (values[row], ids if ids is None or ids.ndim == 1 else ids[row])
                for values, ids in logits
            ]
            rounds.append((list(sequence.tokens), drafts[row], own))
            if answers:
                right = min((row + len(rounds)) % 3, count)
                known = answers[sequence.prompt_length][sequence.generated :]
                drafts[row] = known[:right] + drafts[row][right:]
        return mx.array(drafts, mx.uint32)

    drafter._draw, drafter.propose = recording_draw, recording_propose
    return rounds


def largest_error(name, target, rounds):
    errors = []
    for known, drafts, logits in rounds:
        expected = drafters.library_logits(name, target, known, drafts)
        for (values, ids), theirs in zip(logits, expected, strict=True):
            theirs = theirs if len(theirs) == len(values) else theirs[ids]
            errors.append(mx.abs(values - theirs).max().item())
    return max(errors)
