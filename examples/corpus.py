"""Turns text into batches of skip-gram pairs."""

import re
import sysconfig
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from text_files import InputError

WINDOW = 5
NOISE_WORDS = 64  # shared by all pairs of a batch
_COMMON = 1e-4  # a word that makes up more of the text than this is drawn less often

_VOWEL_SIGNS = "".join(c for c in map(chr, range(0x300, 0x2000)) if unicodedata.category(c).startswith("M"))
_WORD = re.compile(rf"[^\W\d][\w{_VOWEL_SIGNS}]*")


class Batch(NamedTuple):
    centres: np.ndarray
    contexts: np.ndarray  # for each centre, a word that stood near it
    noise: np.ndarray


class Corpus:
    """A text as ids. The commonest word has id 0."""

    def __init__(self, text: str) -> None:
        tokens = _WORD.findall(text.lower())
        counted = Counter(tokens).most_common()
        if len(counted) < 2:
            raise InputError(f"The corpus needs at least two different words, and has {len(counted)}.")
        self.words = [word for word, _ in counted]
        self.index = {word: number for number, word in enumerate(self.words)}
        self.counts = np.array([count for _, count in counted])
        self.ids = np.fromiter(map(self.index.__getitem__, tokens), np.int64, len(tokens))
        self.noise_odds = self.counts**0.75 / np.sum(self.counts**0.75)

    def batches(self, size: int, seed: int = 0) -> Iterator[Batch]:
        """An endless stream, which is the same for the same seed."""
        rng, cumulative = np.random.default_rng(seed), np.cumsum(self.noise_odds)[:-1]
        keep = np.sqrt(max(_COMMON * len(self.ids), 10) / self.counts)[self.ids]
        while True:
            ids = self.ids[rng.random(len(self.ids)) < keep]
            for _ in range(1 + len(ids) // size):
                at = rng.integers(len(ids), size=size)
                distance = rng.integers(1, rng.integers(1, WINDOW + 1, size) + 1)  # nearer words count for more
                near = (at + distance * rng.choice([-1, 1], size)) % len(ids)
                yield Batch(ids[at], ids[near], np.searchsorted(cumulative, rng.random(NOISE_WORDS)))


def standard_library() -> str:
    root = Path(sysconfig.get_path("stdlib"))
    folders = (path for path in root.iterdir() if path.is_dir() and not path.name.endswith("-packages"))
    files = sorted([*root.glob("*.py"), *(file for folder in folders for file in folder.rglob("*.py"))])
    if not files:
        raise InputError(f"This Python has no source files in {root}. Give a text with --corpus.")
    return "\n".join(file.read_text("utf-8", errors="replace") for file in files)
