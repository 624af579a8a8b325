import itertools

import numpy as np
import pytest
from corpus import WINDOW, Corpus
from text_files import InputError


def test_words_are_numbered_by_frequency():
    corpus = Corpus("Café, the CAFÉ; café 42 the_end the हिन्दी")
    assert corpus.words == ["café", "the", "the_end", "हिन्दी"]
    assert corpus.ids.tolist() == [0, 1, 0, 0, 2, 1, 3]


def test_pairs_lie_within_the_window_and_repeat_for_a_seed():
    corpus = Corpus(" ".join(f"w{i}" for i in range(100)))
    for batch, again in itertools.islice(zip(corpus.batches(500), corpus.batches(500)), 3):
        distances = set(((batch.contexts - batch.centres + 50) % 100 - 50).tolist())
        assert distances == set(range(-WINDOW, WINDOW + 1)) - {0}
        assert batch.noise.max() < 100
        np.testing.assert_equal(batch, again)


def test_a_text_without_words_is_refused():
    with pytest.raises(InputError, match="two different words"):
        Corpus("1 2 3 ...")
