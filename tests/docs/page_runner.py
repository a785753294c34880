"""Runs the examples of one Markdown page in order, in the current folder: python page_runner.py PAGE.md [--refresh]

Run are `python` blocks, which share their variables, and lines of `console` blocks that start with `$ npusim`.
A command that should fail ends in `# exits N`. Each line below it must start a line of its output, spacing and a last
`...` apart; `--refresh` rewrites those that do not. A block with `title="NAME"` is saved as the file NAME, and
`<!-- needs: PAGE -->` runs that page's first example.
"""

import contextlib
import difflib
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^( *)```(\w*)([^\n]*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def steps(page):
    """(kind, text, file name or lines of output) for each thing to do."""
    text = page.read_text(encoding="utf-8")
    for other in re.findall(r"<!-- needs: (\S+) -->", text):
        yield next(steps(page.parent / other))
    for indent, language, rest, body in BLOCK.findall(text):
        body = re.sub(f"^{indent}", "", body, flags=re.MULTILINE)
        if title := re.search(r'title="([^"]+)"', rest):
            yield "file", body, title[1]
        elif language == "python":
            yield "python", body, None
        elif language == "console":
            for part in re.split(r"^\$ ", body.replace("\\\n", " "), flags=re.MULTILINE):
                if part.startswith("npusim"):
                    command, *shown = part.splitlines()
                    yield "command", command, list(filter(str.strip, shown))


def outcome_of(command):
    """Its exit status, and the lines that it printed."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = list(lexer)
    if {"|", ">", ">>", "&&", ";"} & set(words):
        script = f'set -o pipefail; npusim() {{ {shlex.quote(sys.executable)} -m npusim "$@"; }}; {command}'
        ended = subprocess.run(["bash", "-c", script], check=False, capture_output=True, text=True)
        return ended.returncode, (ended.stderr + ended.stdout).splitlines()
    from npusim.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(printed):
        try:
            main(words[1:])
        except SystemExit as ended:
            return ended.code, printed.getvalue().splitlines()


def renewed(shown, printed):
    """As much of the most similar printed line. It is `shown` itself if that is still right."""
    words, dots = shown.removesuffix(" ...").split(), " ..." * shown.endswith(" ...")
    if any(" ".join(line.split()).startswith(" ".join(words)) for line in printed):
        return shown
    starts = [re.match(rf"(\s*\S+){{0,{len(words)}}}", line)[0] for line in printed]

    def likeness(start):
        texts = " ".join(start.split()), " ".join(words)
        return [
            difflib.SequenceMatcher(None, *(re.sub(left, "", own) for own in texts)).ratio() for left in (r"\d", "^")
        ]

    return max(starts, key=likeness).removesuffix(",") + dots


def run_command(text, shown, page, refresh):
    expected = re.search(r"# exits (\d+)", text)
    status, printed = outcome_of(text)
    print(*printed, sep="\n")
    if status != int(expected[1] if expected else 0):
        sys.exit(f"`{text}` exited {status}")
    for line in shown:
        if (new := renewed(line, printed)) == line:
            continue
        if not refresh:
            sys.exit(f"`{text}` printed\n{new}\nwhere the page has\n{line}\nRun: python -m tests.docs.refresh")
        page.write_text(page.read_text(encoding="utf-8").replace(f"\n{line}\n", f"\n{new}\n", 1), encoding="utf-8")


def run_page(page, refresh):
    variables = {"__name__": "example"}
    for number, (kind, text, detail) in enumerate(steps(page)):
        print(f"--- {kind}: {detail if kind == 'file' else text}", flush=True)
        if kind == "command":
            run_command(text, detail, page, refresh)
            continue
        path = Path(detail or f"example_{number}.py")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        if kind == "python":
            exec(compile(text, str(path.resolve()), "exec"), variables)


if __name__ == "__main__":
    os.environ["COLUMNS"] = "200"
    run_page(Path(sys.argv[1]), "--refresh" in sys.argv)
