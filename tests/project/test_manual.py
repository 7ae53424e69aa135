"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main

import texelrt
from texelrt.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FIRST = Path(__file__).with_name("first_manual.md")
SLOW = {"language-models.md", "pytorch.md", FIRST.name}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.S)


def with_code():
    for page in filter(lambda page: blocks(page, "python"), [*PAGES, FIRST]):
        yield pytest.param(page, id=page.name, marks=[pytest.mark.models] * (page.name in SLOW))


@pytest.mark.parametrize("page", list(with_code()))
def test_a_pages_python_runs(page, tmp_path, monkeypatch):
    """From top to bottom. A comment after a print is what it prints."""
    monkeypatch.chdir(tmp_path)
    code, printed = "".join(blocks(page, "python")), []
    try:
        exec(code, {"print": lambda *values: printed.append(" ".join(map(str, values)))})
    finally:
        texelrt.compat.uninstall()
    assert printed == re.findall(r"print\(.*\)  # (.*)", code)


def test_the_commands_parse():
    commands = typer.main.get_command(app).commands
    lines = [line for page in PAGES for text in blocks(page, "sh") for line in text.splitlines()]
    calls = [shlex.split(line.split(" < ")[0], comments=True) for line in lines]
    calls = [words[1:] for words in calls if words[:1] == ["texelrt"]]
    assert len(calls) > 5
    for name, *arguments in calls:
        commands[name].make_context(name, arguments)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "benchmarks/README.md"], ids=lambda x: x.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_every_page_flag_and_command_is_listed():
    readme, listing = (
        (ROOT / name).read_text("utf-8") for name in ("README.md", "docs/command-line.md")
    )
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    names = [f"| `{flag}`" for flag in vars(texelrt.flags.Flags())]
    names += [f"| `texelrt {command}" for command in typer.main.get_command(app).commands]
    assert [name for name in names if name not in listing] == []
