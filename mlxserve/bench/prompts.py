"""The texts that the workloads send."""

import random

# Common words, each of which is one token in most vocabularies.
_WORDS = (
    "river stone market window garden letter morning bridge forest winter island kitchen village "
    "mountain paper doctor engine summer train music light water field house road horse city ship"
)


def words(chance: random.Random, count: int) -> str:
    return " ".join(chance.choices(_WORDS.split(), k=count))
