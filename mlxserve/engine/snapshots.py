"""Chooses where in a prompt to snapshot the state that cannot be rewound."""

from mlxserve.engine.sequence import Sequence

# Each snapshot costs memory and a copy, so none is taken this close to another.
MIN_GAP = 16
FIRST_STEP_BACK = 32


def next_turn(sequence: Sequence) -> int:
    """Where the conversation's next prompt will last agree with this one, whatever the template."""
    end = sequence.prompt_length - 1
    boundary = max((position for position in sequence.boundaries if position <= end), default=0)
    return boundary if boundary in sequence.snapshot_positions else end


def choose_positions(sequence: Sequence, branch: int, limit: int) -> set[int]:
    """The positions that later prompts are likeliest to share, among those still to compute.

    `branch` is where this prompt diverges from the ones that came before it.
    """
    end = sequence.prompt_length - 1
    boundaries = [position for position in sequence.boundaries if position <= end]
    # Past a picture's edge there is the picture to encode, however few its tokens.
    edges = [edge for item in sequence.media[-1:] for edge in (item.start, item.end)]
    wanted = [
        # The next turn. Templates rewrite what follows the last message, so the end won't do.
        *boundaries[-1:],
        # Another question about the same pictures.
        *edges[1:],
        # A third prompt with the same start.
        branch,
        # The system prompt.
        *[position for position in boundaries if position >= MIN_GAP][:1],
        # An edited last message.
        *boundaries[-2:-1],
        # Another picture after the same words.
        *edges[:1],
    ]
    # An edit anywhere else then costs at most twice the tokens that follow it.
    wanted += [end - (FIRST_STEP_BACK << power) for power in range(end.bit_length())]
    wanted += reversed(boundaries)

    chosen: list[int] = []
    for position in wanted:
        picture = sequence.uncuttable_at(position)
        if picture:
            position = picture.start
        spaced = all(abs(position - other) >= MIN_GAP for other in (sequence.num_computed, *chosen))
        if sequence.num_computed < position <= end and (spaced or position in edges):
            chosen.append(position)
    # The end serves an exact repeat.
    return {*chosen[: limit - 1], end}


def chunk_end(sequence: Sequence, start: int, end: int, snapshots_in_pass: bool) -> int:
    """Where a prefill chunk that should reach `end` does stop, given snapshots and pictures."""
    if not snapshots_in_pass:
        end = min(sequence.snapshots_within(start, end), default=end)
    picture = sequence.uncuttable_at(end)
    if picture is None:
        return end
    return picture.start if picture.start > start else picture.end
