import re

import pytest
import recommender
from ratings import generate_ratings


def test_it_learns_from_a_ratings_file(tmp_path, capsys):
    ratings = generate_ratings(60, 400, 10_000)
    lines = [
        f"user {user};film {item};{score}" for user, item, score in zip(ratings.users, ratings.items, ratings.scores)
    ]
    (tmp_path / "ratings.csv").write_text("\n".join(["User;Movie;Rating", *lines, "Total;;"]))
    recommender.main(["--ratings", str(tmp_path / "ratings.csv"), "--epochs", "8"])
    shown = capsys.readouterr().out
    learnt, guessed = map(float, re.search(r"RMSE.*: (\S+)\. .* gives (\S+)\.", shown).groups())
    assert learnt < 0.7 * guessed
    assert "repaired" in shown
    assert "skipped for lack of a user, item or rating: 1, from line 10002" in shown
    assert len(re.findall(r"^  \S+  film \d+$", shown, re.M)) == 5


def test_a_missing_file_is_a_plain_error(tmp_path):
    with pytest.raises(SystemExit, match=r"error: Cannot read .*absent: No such file"):
        recommender.main(["--ratings", str(tmp_path / "absent")])
