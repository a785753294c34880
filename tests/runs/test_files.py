import os

import pytest

from compiler.errors import FileError, LimitError
from compiler.files import read_text, read_toml, replacing, write_file
from compiler.files.writing import LEDGER

TEXT = 'name = "卷积"\nsize = 2\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "gbk"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "file").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "file") == TEXT
    assert read_toml(tmp_path / "file") == {"name": "卷积", "size": 2}


def test_what_cannot_be_read_is_named(tmp_path):
    (tmp_path / "binary").write_bytes(bytes(range(1, 256)) + b"\0")
    (tmp_path / "broken").write_text("size = = 2")
    for name, message in {"absent": "no file", ".": "a folder", "binary": "not a text", "broken": "line 1"}.items():
        with pytest.raises(FileError, match=message):
            read_toml(tmp_path / name)
    with pytest.raises(LimitError):
        read_text(tmp_path / "broken", max_bytes=9)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    write_file(tmp_path / "new" / "file", "old", "a note")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "new" / "file", "a note", lambda _: True) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert sorted(os.listdir(tmp_path / "new")) == [LEDGER, "file"] and (tmp_path / "new" / "file").read_text() == "old"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("层\n", "gbk"),
        ("卷积1\n", "gbk"),
        ("a,b\n1,2\n合计\n", "gbk"),
        ("durée;coût €\n", "cp1252"),
        ('"1×2";;\n', "utf-8"),
    ],
)
def test_a_short_file_is_read_in_its_own_encoding(tmp_path, text, encoding):
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file") == text


@pytest.mark.parametrize("line", ["{} = 1", "[{}]", "[[ {} ]]", "x = {{ y = 1, {} = 1 }}"])
@pytest.mark.parametrize("part", ["a", '"a b" '])
def test_a_key_of_very_many_parts_is_refused_unread(tmp_path, line, part):
    (tmp_path / "file").write_text("first = 1\n" + line.format(".".join([part] * 40_000)))
    with pytest.raises(LimitError, match="line 2: a key has more than 32 parts"):
        read_toml(tmp_path / "file")


def test_deep_tables_are_refused(tmp_path):
    (tmp_path / "file").write_text("x = " + "{a.b.c = " * 20 + "1" + "}" * 20)
    with pytest.raises(LimitError, match="32 deep"):
        read_toml(tmp_path / "file")
