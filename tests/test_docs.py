"""The docs' links lead somewhere, and the messages that they quote are the code's."""

import ast
import re
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return [link for link in re.findall(r"\]\(([^)\s]+)", text) if not re.match(r"\w+:", link)]


def anchors(page):
    """As GitHub makes them: lower case, no punctuation, and a number on each repeat."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.M)
    names = [re.sub(r"[^\w -]", "", heading.strip().lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{n}" if n else name for name in names for n in range(names.count(name))}


def resolves(page, link):
    path, _, anchor = unquote(link).partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    assert [link for link in links(page) if not resolves(page, link)] == []


def test_the_readme_leads_to_every_page():
    readme, *pages = PAGES
    assert {page.relative_to(ROOT).as_posix() for page in pages} <= set(links(readme))


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## 1. A `b`, c\n[x](#1-a-b-c) [`x`](#d) ![x](gone.svg)\n```\n# d\n[x](code)\n```\n")
    assert [link for link in links(page) if not resolves(page, link)] == ["#d", "gone.svg"]


def test_troubleshooting_quotes_the_codes_messages():
    strings = "\n".join(
        node.value
        for package in ("gateway", "scheduler_bridge")
        for path in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    cells = re.findall(r"^\| (`[^|]+`) \|", prose(ROOT / "docs" / "troubleshooting.md"), flags=re.M)
    parts = [part.strip() for quote in re.findall("`(.+?)`", " ".join(cells)) for part in quote.split("…")]
    assert parts
    assert [part for part in parts if part not in strings] == []
