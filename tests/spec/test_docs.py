"""The manual names every key, rule, command and public name, and its links hold."""

import re
import runpy
from pathlib import Path

import hushfed
from hushfed.spec.checking import is_key
from hushfed.spec.json_schema import entries
from hushfed.spec.kinds import sections, table_of

DOCS = Path(__file__).parents[2] / "docs"


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def rows(text):
    """The second cell of each table row, by the code in its first."""
    return dict(re.findall(r"^\| `([\w.-]+)[^|]*\| ([^|]*) \|", text, re.MULTILINE))


def test_the_generated_pages_are_current():
    for path, text in runpy.run_path(DOCS.parent / "tools/write_reference.py")["pages"]().items():
        assert page(path.name) == text, "Run: python tools/write_reference.py"


def test_every_key_says_what_it_means():
    keys = {prefix + key.name: key for prefix, section in sections() for key in entries(section)}
    assert [name for name, key in keys.items() if not (key.meaning or table_of(key.kind))] == []


def test_every_link_leads_somewhere():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    root, broken = DOCS.parent, []
    for path in [*root.glob("*.md"), *DOCS.glob("*.md"), *root.glob("examples/*/*.md")]:
        prose = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose):
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {file}#{anchor}")
    assert broken == []


def test_every_public_name_is_listed():
    assert rows(page("python.md")).keys() >= set(hushfed.__all__)


def test_every_key_that_a_guide_names_exists():
    tables = {prefix.partition(".")[0] for prefix, _ in sections()}
    pages = ("tutorial.md", "concepts.md", "migrating.md", "commands.md", "python.md")
    named = re.findall(r"`(?:--set '?)?((\w+)\.[\w.]+)[ `=]", "".join(map(page, pages)))
    unknown = {key for key, table in named if table in tables and not is_key(key)}
    assert unknown - {"model.safetensors"} == set()
