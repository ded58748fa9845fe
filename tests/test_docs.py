"""The manual is true: its samples run, its links lead somewhere, and its generated pages are current."""

import doctest
import importlib.util
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pumice as pm

pytestmark = pytest.mark.host

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def program_of(page):
    """The page's Python blocks, each on the lines that it has in the page, so that a traceback points there."""
    text, program = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        if block[2] == "python":
            program += "\n" * (text.count("\n", 0, block.start(3)) - program.count("\n"))
            program += re.sub(rf"(?m)^{block[1]}", "", block[3])
    return program


def prose_of(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page):
    """As GitHub makes them."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose_of(page))
    slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{earlier}" if (earlier := slugs[:i].count(slug)) else slug for i, slug in enumerate(slugs)}


def python(*arguments, folder=ROOT):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr


def with_needs(page):
    uses_halves = re.search(r"\.half\(\)|\"float16\"", program_of(page)) and "features" not in program_of(page)
    return pytest.param(page, id=page.name, marks=[pytest.mark.needs] if uses_halves else [])


@pytest.mark.parametrize("page", [with_needs(page) for page in PAGES if program_of(page)])
def test_samples_run_in_order(page, tmp_path):
    """In a process of their own, since a sample may define a contract or close an engine."""
    for words, extra in (("import onnx", "onnx"), ("pm.from_torch(", "onnx")):
        if words in program_of(page) and not importlib.util.find_spec(extra):
            pytest.skip(f"{extra} is not installed")
    checked = (
        "from pumice.engine.vulkan.bridge import validation_messages as _said\nassert not (_found := _said()), _found\n"
    )
    (script := tmp_path / f"{page.stem}_page.py").write_text(program_of(page) + checked, encoding="utf-8")
    python(script, folder=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if "://" not in link and not (target.exists() and (not anchor or anchor in anchors_of(target))):
            broken.append(link)
    assert not broken


def test_generated_pages_are_current():
    python("scripts/generated_docs.py", "--check")


@pytest.mark.parametrize("name", [name for name in sorted(pm.__all__) if ">>>" in (getattr(pm, name).__doc__ or "")])
def test_a_docstrings_example_gives_what_it_says(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(
        inspect.getdoc(getattr(pm, name)), {"pm": pm, "np": np}, name, None, 0
    )
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
