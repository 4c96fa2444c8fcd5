"""The prompts that a head is trained on, and those that are held out to judge it.

The model writes the answers, so a prompt only has to lead it somewhere new. Half of the subjects
are therefore words from its own vocabulary. Any list of wordings is narrow beside what users ask,
so the model also writes prompts itself.
"""

import random
import re
from collections.abc import Callable
from typing import NamedTuple

_SUBJECTS = """
    volcanoes, the Roman Empire, climate change, photosynthesis, inflation, black holes, jazz,
    vaccines, chess, the printing press, democracy, sleep, electric cars, coral reefs, friendship,
    machine learning, the French Revolution, baking bread, marathon training, remote work, DNA,
    the stock market, ancient Egypt, gardening, social media, the immune system, earthquakes, dogs,
    renewable energy, the Internet, meditation, Shakespeare, public transport, coffee, evolution,
    saving for retirement, photography, the Second World War, learning a language, gravity, bees,
    job interviews, cybersecurity, the solar system, healthy eating, architecture, football, rivers,
    starting a business, memory, recycling, probability, impressionist painting, travel in Japan,
    parenting, databases, human rights, the weather, time management, video games, electricity,
    the Industrial Revolution, stress, supply chains, philosophy, camping, antibiotics, cinema,
    taxes, the human heart, marketing, poetry, farming, quantum mechanics, teamwork, the oceans
"""
_PROSE = """
    Tell me about {a}.|What should I know about {a}?|Explain {a} to a beginner.
    Write an essay on {a}.|Write a blog post about {a} and {b}.|Give an overview of {a}.
    How is {a} related to {b}?|Compare {a} with {b}.|What are the pros and cons of {a}?
    Why do people care about {a}?|List five facts about {a}, and explain each.
    Give me step-by-step advice on {a}.|What are common mistakes with {a}?|Discuss {a} in detail.
    Write a story that involves {a} and {b}.|Tell a tale in which someone discovers {a}.
    Begin a novel about {a}.|Write an email to my manager about {a}.|Write a speech on {a}.
    Write a news article about {a}.|Summarize the history of {a}.|How might {a} change in future?
    I'm worried about {a}. What can I do?|Can you help me understand {a}?|Make a plan for {a}.
    What does "{a}" mean? Give examples.|Write a dialogue between two people about {a}.
    Argue for and against {a}.|How does {a} affect daily life?|Write a poem about {a}.
    Draft a report on {a} for a company.|Suggest some ideas around {a}.|How does {a} work?
    I am a student. Teach me about {a}, with an example.|Write a review of a book on {a}.
    Make up a word problem about {a}, and solve it step by step.|Paint a picture of {a} in words.
"""
_CODE = """
    Write a {language} function to {task}.|How do I {task} in {language}? Explain the code.
    Write {language} code to {task}, with tests.|Write a {language} class that models {a}.
    Show a short {language} program about {a}.|Write a SQL schema and queries for {a}.
    Give a JSON object that describes {a}.|Write a shell script to {task}.
"""
_LANGUAGES = "Python, Python, Python, JavaScript, TypeScript, Java, C++, Rust, Go, Swift"
_TASKS = """
    sort a list of records, parse a CSV file, reverse a string, find duplicates, merge two arrays,
    call a REST API, count words in a file, validate an email address, walk a directory tree,
    search a binary tree, cache results, compute a moving average, retry a failed request,
    find prime numbers, format a date, flatten a nested list, read a configuration file
"""
_FOREIGN = """
    Explica qué es {a} y por qué importa.|Écris un texte en français sur {a}.
    Erkläre ausführlich: {a}.|Escreva um artigo sobre {a}.|Parlami di {a}.|请介绍一下{a}。
    {a}について日本語で説明してください。|Расскажи подробно про {a}.|{a}에 대해 설명해 주세요.
"""
_TOOLS = {
    "search": ("query", "Search for {a}."),
    "read_file": ("path", "Open my notes on {a}."),
    "send_message": ("text", "Message the team about {a}."),
    "run_command": ("command", "Find the files that mention {a}."),
}
# A prompt by the model takes two numbers: one to write it, and one to answer it.
_SHARES = {"model": 2 * 45, "prose": 37, "code": 10, "foreign": 4, "tool": 4}

# Their wording and their subjects are in none of the lists above.
HELD_OUT = (
    "My neighbour's tree drops leaves in my yard. How could I raise it with her politely?",
    "Describe a lighthouse keeper's evening during a storm.",
    "In a few paragraphs, say how paper money came to be trusted.",
    "What would a town lose if its library closed?",
    "Our club needs a welcome letter for new members. Please draft one.",
    "I need a Python generator that yields the lines of a log in batches.",
)


class TrainingPrompt(NamedTuple):
    """A user's message, and the tools on offer with the name of each one's argument."""

    text: str
    tools: dict[str, str]


class PromptMaker:
    """Makes the prompt of any number. The user's own, if there are any, are every other one."""

    def __init__(
        self, piece: Callable[[int], bytes], vocabulary: int, user_prompts: list[str]
    ) -> None:
        # Tokenizers number their more frequent words first.
        pieces = map(piece, range(min(vocabulary, 30_000)))
        words = [text[1:].decode() for text in pieces if re.fullmatch(rb" [A-Za-z]{5,}", text)]
        self._subjects = _items(_SUBJECTS, ",")
        self._words = words or self._subjects
        self._user_prompts = user_prompts

    def make(self, number: int) -> TrainingPrompt | None:
        """The prompt of this number, or None if it is the model's to write."""
        if self._user_prompts and number % 2 == 0:
            return TrainingPrompt(self._user_prompts[number // 2 % len(self._user_prompts)], {})
        rng = random.Random(number)
        a, b = (rng.choice(rng.choice([self._subjects, self._words])) for _ in range(2))
        (kind,) = rng.choices(list(_SHARES), list(_SHARES.values()))
        if kind == "model":
            return None
        if kind == "tool":
            names = rng.sample(list(_TOOLS), 2)
            tools = {name: _TOOLS[name][0] for name in sorted(names)}
            return TrainingPrompt(_TOOLS[names[0]][1].format(a=a), tools)
        templates = _items({"prose": _PROSE, "code": _CODE, "foreign": _FOREIGN}[kind], "|")
        language, task = (rng.choice(_items(text, ",")) for text in (_LANGUAGES, _TASKS))
        text = rng.choice(templates).format(a=a, b=b, language=language, task=task)
        return TrainingPrompt(text, {})


def _items(text: str, separator: str) -> list[str]:
    parts = (part.strip() for line in text.splitlines() for part in line.split(separator))
    return list(filter(None, parts))
