"""End-of-turn detection: whether a speaker who has paused is finished."""
