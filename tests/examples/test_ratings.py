import pytest
from ratings import read_ratings
from text_files import InputError

WANT = [("ann", "Heat", 4.5), ("007", "Up", 3.0), ("ann", "Up", 1.0)]


@pytest.fixture
def read(tmp_path):
    def read(text, columns=None):
        (tmp_path / "ratings.csv").write_text(text)
        return read_ratings(tmp_path / "ratings.csv", columns)

    return read


def triples(ratings):
    named = zip(ratings.users, ratings.items, ratings.scores)
    return [(ratings.user_names[user], ratings.item_names[item], score) for user, item, score in named]


@pytest.mark.parametrize(
    "text",
    [
        "userId,movieId,rating,timestamp\nann,Heat,4.5,9\n007,Up,3,9\nann,Up,1,9\n",
        "ann\tHeat\t4.5\t9\n007\tUp\t3\t9\nann\tUp\t1\t9",
        "ann::Heat::4.5::9\n007::Up::3::9\nann::Up::1::9\n",
        "ann;Heat;4,5\n007;Up;3,0\nann;Up;1,0\n",
        "The films that we saw\n\nuser|item|rating\nann|Heat|4.5\n007|Up|3\nann|Up|1\n",
        "ann Heat 4.5\n007  Up 3\nann Up 1\n",
        'Our ratings;;\n\nRating;"Item ID";User-ID\n4,5;Heat;ann\n;;\n3,0;Up;007\n1;Up; ann \n',
    ],
)
def test_common_layouts_give_the_same_ratings(read, text):
    assert triples(read(text)) == WANT


@pytest.mark.parametrize("columns", [["Who", "what", "how good"], ["3", "2", "1"]])
def test_unknown_headings_must_be_named(read, columns):
    text = "how good,what,who\n4.5,Heat,ann\n3,Up,007\n1,Up,ann\n"
    with pytest.raises(InputError, match="--columns"):
        read(text)
    assert triples(read(text, columns)) == WANT


def test_incomplete_lines_are_counted(read):
    ratings = read("bob,Up,NaN\nann,Heat,4.5\n007,Up,3\nbob,Heat\nann,Up,1\nTotal,,8.5\n")
    assert (triples(ratings), ratings.skipped) == (WANT, [1, 4, 6])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bob,Up,good", "Line 3 .*'good' is not a finite number"),
        ("bob,Up,1e99", "Line 3 .*not a finite number"),
        ('bob,Up,"1,250"', "Line 3 .*ambiguous"),
        ("bob,Up,4,5", "Line 3 .*too many cells"),
        ("", "at least two ratings"),
    ],
)
def test_a_line_that_cannot_be_read_is_named(read, line, cause):
    with pytest.raises(InputError, match=cause):
        read(f"user,item,rating\nann,Heat,4\n{line}\n")


def test_a_file_of_one_column_is_named(read):
    with pytest.raises(InputError, match="what separates the cells"):
        read("ann\nbob\ncyd\n")
