"""Opening a report in a real browser, and reading it as a user does."""

import csv
import io
import re
from contextlib import contextmanager
from pathlib import Path

import pytest

from npusim.cli import main

SAVED = """async table => {
    let saved;
    const {createObjectURL} = URL, {click} = HTMLAnchorElement.prototype;
    URL.createObjectURL = blob => createObjectURL(saved = blob);
    HTMLAnchorElement.prototype.click = () => {};
    table.querySelector('.save').click();
    URL.createObjectURL = createObjectURL, HTMLAnchorElement.prototype.click = click;
    return saved.text();
}"""
SHOWN = (
    "table => [...table.querySelectorAll('tbody > tr:not(.detail)')].map(row => [...row.cells].map(x => x.textContent))"
)
WATCH_FOCUS = """async () => {
    while (document.querySelector('.chart:not(:has(.modebar))')) await new Promise(done => setTimeout(done, 50));
    const stops = [...document.querySelectorAll('a, button, input, select, summary, [tabindex="0"]')];
    document.body.style.opacity = 0; // drawing the page after each key takes most of the time
    window.unvisited = new Set(stops.filter(stop => stop.tabIndex >= 0));
    addEventListener('focusin', event => unvisited.delete(event.target));
}"""
TABLES = f"""Promise.all([...document.querySelectorAll('.table')].map(async table => ({{
    columns: [...table.querySelectorAll('th')].map(head => {{
        head.firstChild.click();
        const cells = ({SHOWN})(table).map(cells => cells[head.cellIndex]);
        return {{title: head.textContent, is_numeric: head.matches('.number'), order: head.ariaSort, cells}};
    }}),
    shown: ({SHOWN})(table),
    saved: await ({SAVED})(table),
}})))"""


def npusim_command(*arguments):
    with pytest.raises(SystemExit) as ended:
        main([str(argument) for argument in arguments])
    assert ended.value.code in (0, 1), arguments


@contextmanager
def opened(browser, path, fragment=""):
    """Afterwards the page must have logged nothing, asked for nothing, and run none of a user's text."""
    with browser.new_page() as page:
        faults = []
        page.set_default_timeout(120_000)
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on(
            "request", lambda request: request.url.startswith(("file:", "blob:", "data:")) or faults.append(request.url)
        )
        page.goto(Path(path).absolute().as_uri() + fragment)
        assert not faults
        page.wait_for_selector(".main-svg")
        yield page
        assert page.evaluate("window.attacked") is None
        assert not re.search(r"NaN|undefined|null|\[object", page.inner_text("main"))
        assert not faults


def shown_rows(page, section):
    """The rows of a section's table that are in view, by column title."""
    table = page.locator(f"{section} .table").first
    titles = table.locator("th").all_text_contents()
    return [dict(zip(titles, cells)) for cells in table.evaluate(SHOWN)]


def records(text):
    return list(csv.reader(io.StringIO(text.removeprefix("\ufeff"))))


def number(text):
    return float(text.replace(",", "").removesuffix("%"))


def work_in(evaluate, press_tab):
    """The Tab key reaches every control, and each table sorts and saves the values that it shows."""
    evaluate(WATCH_FOCUS)
    for _ in range(20):  # a browser may add stops of its own, such as a table that scrolls
        if left := evaluate("unvisited.size"):
            press_tab(left)
    evaluate("document.body.style.opacity = 1")
    assert evaluate("[...unvisited].map(stop => stop.outerHTML)") == []

    tables = evaluate(TABLES)
    assert tables
    for table in tables:
        (titles, *saved), columns = records(table["saved"]), table["columns"]
        assert titles == [column["title"] for column in columns] and table["shown"]
        for column in (column for column in columns if column["is_numeric"]):
            values = [number(cell) for cell in column["cells"] if cell]
            assert values == sorted(values, reverse=column["order"] == "descending")
        for cells, fields in zip(table["shown"], saved[: len(table["shown"])], strict=True):
            assert fields == [cell.replace(",", "") if own["is_numeric"] else cell for cell, own in zip(cells, columns)]


def work_in_chromium(page):
    work_in(page.evaluate, lambda times: [page.keyboard.press("Tab") for _ in range(times)])
