import bz2
import gzip
import lzma
import unicodedata

import pytest

from condgen import CondgenError, read_lines
from condgen.data.readers.lines import aligned_lines

LINES = ["Où est l'été ?", "", "개가 짖었다"]
CLEAN = "\n".join(LINES) + "\n"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("crlf", CLEAN.replace("\n", "\r\n").encode()),
        ("bom", CLEAN.encode("utf-8-sig")),
        ("unended", CLEAN[:-1].encode()),
        ("nfd", unicodedata.normalize("NFD", CLEAN).encode()),
        ("a.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("a.BZ2", bz2.compress(CLEAN.encode())),
        ("a.xz", lzma.compress(CLEAN.encode())),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert list(read_lines(tmp_path / name)) == LINES


@pytest.mark.parametrize("stray", ["\r", "\u2028", "\x85", "\f", "\t"])
def test_only_a_line_feed_ends_a_line(tmp_path, stray):
    (tmp_path / "a").write_bytes(f"a{stray}b\nc\n".encode())
    assert list(read_lines(tmp_path / "a")) == [f"a{stray}b", "c"]


@pytest.mark.parametrize(("encoding", "line"), [("latin-1", 2), ("utf-16", 1), ("utf-16-le", 1)])
def test_other_encodings_are_refused_until_named(tmp_path, encoding, line):
    (tmp_path / "a").write_bytes("plain\nété\n".encode(encoding))
    with pytest.raises(CondgenError, match=rf"a:{line}: .*'encoding'"):
        list(read_lines(tmp_path / "a"))
    assert list(read_lines(tmp_path / "a", encoding)) == ["plain", "été"]


def test_cut_archive_and_missing_file_are_errors(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(CLEAN.encode())[:-9])
    with pytest.raises(CondgenError, match="cannot be read"):
        list(read_lines(tmp_path / "a.gz"))
    with pytest.raises(CondgenError, match="does not exist"):
        list(read_lines(tmp_path / "b"))


def test_aligned_files_may_differ_only_in_blank_lines_at_the_end(tmp_path):
    paths = [tmp_path / "de", tmp_path / "en"]
    paths[0].write_text("a\n\nc\n\n\n")
    paths[1].write_text("x\n\nz")
    assert list(aligned_lines(paths)) == [("a", "x"), ("", ""), ("c", "z")]
    paths[1].write_text("x\ny\n")
    with pytest.raises(CondgenError, match=r"de has 3 lines but .*en has 2"):
        list(aligned_lines(paths))
