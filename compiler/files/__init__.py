"""Reading files as people save them, and writing files whole, with nothing of the user's lost."""

from compiler.files.inputs import PathLike, guarded, is_input, note_input
from compiler.files.reading import MAX_SETTINGS_BYTES, MAX_TEXT_BYTES, read_bytes, read_json, read_text, read_toml
from compiler.files.writing import check_output, replacing, write_file

__all__ = [
    "MAX_SETTINGS_BYTES",
    "MAX_TEXT_BYTES",
    "PathLike",
    "check_output",
    "guarded",
    "is_input",
    "note_input",
    "read_bytes",
    "read_json",
    "read_text",
    "read_toml",
    "replacing",
    "write_file",
]
