import os

import pytest

from compiler.errors import FileError, LimitError
from compiler.files import read_text, read_toml, replacing, write_atomically

TEXT = 'name = "卷积"\nsize = 2\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gbk"])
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
    write_atomically(tmp_path / "new" / "file", "old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "new" / "file") as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert os.listdir(tmp_path / "new") == ["file"] and (tmp_path / "new" / "file").read_text() == "old"
