import re

import numpy as np
import pytest
import word2vec

TOPICS = [["cat", "dog", "cow", "hen", "pig", "fox", "owl"], ["red", "blue", "pink", "grey", "tan", "teal", "gold"]]


@pytest.fixture
def text(tmp_path):
    """Passages on one topic each."""
    rng = np.random.default_rng(0)
    passages = [" ".join(rng.choice(TOPICS[number % 2], 500)) for number in range(4)]
    (tmp_path / "text").write_text(" ".join(passages), encoding="utf-16")
    return tmp_path / "text"


@pytest.mark.parametrize("optimizer", ["adam", "rmsprop"])
def test_words_of_one_topic_become_neighbours(text, capsys, optimizer):
    options = f"--optimizer {optimizer} --steps 60 --compare-steps 2 --words Cat teal zebra"
    word2vec.main(["--corpus", str(text), *options.split()])
    shown = capsys.readouterr().out
    for word, topic in zip(["cat", "teal"], TOPICS):
        assert {word, *re.search(rf"^  {word} +(.*)", shown, re.M)[1].split(", ")} == set(topic)
    assert "zebra        is not in the corpus" in shown


def test_a_missing_corpus_is_a_plain_error(tmp_path):
    with pytest.raises(SystemExit, match=r"error: Cannot read .*absent: No such file"):
        word2vec.main(["--corpus", str(tmp_path / "absent")])
