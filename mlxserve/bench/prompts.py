"""The texts that the workloads send."""

import random

# Common words, each of which is one token in most vocabularies.
_WORDS = (
    "river stone market window garden letter morning bridge forest winter island kitchen village "
    "mountain paper doctor engine summer train music light water field house road horse city ship"
)

# For speech, in or out.
SENTENCES = [
    "The harbour was quiet before dawn.",
    "A single boat crossed the bay.",
    "Its engine echoed off the cliffs.",
    "Two gulls followed it out to sea.",
    "The baker opened her shutters.",
    "Warm air spilled into the street.",
    "A child ran past with a kite.",
    "The church clock struck six.",
    "Somebody laughed on the pier.",
    "Then the whole town woke up.",
]


def words(rng: random.Random, count: int) -> str:
    """Return random words, of about one token each."""
    return " ".join(rng.choices(_WORDS.split(), k=count))


def every_word() -> str:
    """Return all of the words, a few times over, to find how many tokens a word takes."""
    return " ".join([_WORDS] * 5)


def story(rng: random.Random) -> str:
    """Return a short prompt that asks for a long reply."""
    return f"{words(rng, 4)}: write a long story, in ten chapters, that uses these words."


def rename(rng: random.Random) -> str:
    """Return a code edit as agents ask for them, with most of the answer in the prompt."""
    item, group = rng.sample(_WORDS.split(), 2)
    return f'''Here is some Python code:

```python
def summarise_{item}(records, limit={rng.randrange(10, 99)}):
    """Count each {group} and report the largest."""
    totals = {{}}
    for record in records:
        if record.get("deleted"):
            continue
        key = record["{group}"].strip().lower()
        totals[key] = totals.get(key, 0) + record["amount"]
    ranked = sorted(totals.items(), key=lambda pair: -pair[1])
    lines = []
    for position, (key, amount) in enumerate(ranked[:limit], start=1):
        lines.append(f"{{position}}. {{key}}: {{amount:.2f}}")
    if len(ranked) > limit:
        lines.append(f"and {{len(ranked) - limit}} more")
    return "\\n".join(lines)
```

Rewrite the code exactly as it is, but rename `totals` to `sums`.'''
