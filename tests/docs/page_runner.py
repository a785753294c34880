"""Runs the examples of one Markdown page in order, in the current folder: python page_runner.py PAGE.md

Run are `python` blocks, which share their variables, and lines of `console` blocks that start with `$ npusim`.
A command that should fail ends in `# exits N`. A block with `title="NAME"` is saved as the file NAME.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def steps(page):
    """(kind, text, file name) for each thing to do."""
    for indent, language, rest, body in BLOCK.findall(page.read_text(encoding="utf-8")):
        body = re.sub(f"^{indent}", "", body, flags=re.MULTILINE)
        if title := re.search(r'title="([^"]+)"', rest):
            yield "file", body, title[1]
        elif language == "python":
            yield "python", body, None
        elif language == "console":
            for line in body.replace("\\\n", " ").splitlines():
                if line.startswith("$ npusim"):
                    yield "command", line[2:], None


def status_of(command):
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = list(lexer)
    if {"|", ">", ">>", "&&", ";"} & set(words):
        script = f'set -o pipefail; npusim() {{ {shlex.quote(sys.executable)} -m npusim "$@"; }}; {command}'
        return subprocess.run(["bash", "-c", script], check=False).returncode
    from npusim.cli import main

    try:
        main(words[1:])
    except SystemExit as ended:
        return ended.code


def run_page(page):
    variables = {"__name__": "example"}
    for number, (kind, text, name) in enumerate(steps(page)):
        print(f"--- {kind}: {name or text}", flush=True)
        if kind == "command":
            expected = re.search(r"# exits (\d+)", text)
            if (status := status_of(text)) != int(expected[1] if expected else 0):
                sys.exit(f"`{text}` exited {status}")
            continue
        path = Path(name or f"example_{number}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        if kind == "python":
            exec(compile(text, str(path.resolve()), "exec"), variables)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
