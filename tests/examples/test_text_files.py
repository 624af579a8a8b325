import gzip
import unicodedata

import pytest
from text_files import InputError, read_text

TEXT = "Le café de Zoë\nétait fermé.\n"


@pytest.mark.parametrize(
    "data",
    [
        *(
            TEXT.encode(name)
            for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1")
        ),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode(),
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "text").write_bytes(data)
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Сегодня в городе хорошая погода.\n" * 5, "cp1251"), ("plain words\n" * 30_000 + TEXT, "utf-8")],
    ids=["cyrillic", "accents only at the end"],
)
def test_the_whole_file_decides_the_encoding(tmp_path, text, encoding):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "text") == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf \r\n", "empty"),
        (gzip.compress(TEXT.encode(), mtime=0), "not text"),
        (TEXT.encode() + b"\xc3", "damaged.*position 32"),
    ],
)
def test_a_file_without_text_is_named(tmp_path, data, cause):
    (tmp_path / "notes").write_bytes(data)
    with pytest.raises(InputError, match=f"notes.*{cause}"):
        read_text(tmp_path / "notes")


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(InputError, match="absent: No such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(InputError, match="Cannot read"):
        read_text(tmp_path)
