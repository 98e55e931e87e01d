"""The manual's code and what it quotes. `mkdocs build --strict` checks its links."""

import ast
import inspect
import re
import types
from pathlib import Path

import pytest

import qatsync

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language="python"):
    """Those marked py use names that they leave to the reader; other tests supply those."""
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = vars(types.ModuleType("__main__"))
    for number, block in enumerate(blocks(page)):
        exec(compile(block, f"{page.name}, block {number}", "exec"), names)


def test_the_index_has_every_public_name():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(qatsync.__all__)


def test_docstrings_describe_every_argument():
    missing = [
        (name, argument)
        for name in qatsync.__all__
        for argument in inspect.signature(getattr(qatsync, name)).parameters
        if argument != "model" and f" {argument}: " not in getattr(qatsync, name).__doc__
    ]
    assert missing == []


def texts(node):
    """The strings in some code, with "…" for each field of an f-string."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):  # a docstring
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


@pytest.fixture(scope="module")
def source():
    return [ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py")]


@pytest.fixture(scope="module")
def phrases():
    cells = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/messages.md").read_text(), re.MULTILINE)
    return re.findall(r"`(.*?)`", " ".join(cells))


def test_the_quoted_messages_are_in_the_source(source, phrases):
    said = "\n".join(text for module in source for text in texts(module))
    assert phrases
    assert [phrase for phrase in phrases if phrase not in said] == []


def test_the_page_of_messages_has_every_warning(source, phrases):
    """Of those whose text is written in the call, and not handed to it."""
    calls = (node for module in source for node in ast.walk(module) if isinstance(node, ast.Call))
    warnings = [
        " ".join(texts(call))
        for call in calls
        if getattr(call.func, "attr", getattr(call.func, "id", "")) in ("warn", "warn_once")
    ]
    written = [text for text in warnings if len(text.split()) > 7]
    assert written
    assert [text for text in written if not any(phrase in text for phrase in phrases)] == []
