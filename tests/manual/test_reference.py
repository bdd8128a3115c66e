"""The manual names every key, rule, command and public name, and its links hold."""

import re
import runpy
import tomllib

from manual.reader import ROOT, blocks

import hushfed
from hushfed.spec.checking import is_key
from hushfed.spec.json_schema import entries
from hushfed.spec.kinds import sections, table_of

DOCS = ROOT / "docs"
PAGES = sorted(DOCS.rglob("*.md"))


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
    for path in [*root.glob("*.md"), *PAGES, *root.glob("examples/*/*.md")]:
        prose = re.sub(r"```.*?```", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose):
            target = path.parent / file if file else path
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{path.name}: {file}#{anchor}")
    assert broken == []


def test_every_public_name_is_listed():
    assert rows(page("commands.md")).keys() >= set(hushfed.__all__)


def test_every_page_is_in_the_readme():
    readme = page("../README.md")
    assert [one for one in PAGES if f"({one.relative_to(DOCS.parent)})" not in readme] == []


def test_every_key_that_a_page_names_exists():
    tables = {prefix.partition(".")[0] for prefix, _ in sections()}
    text = "".join(page(one) for one in PAGES if one.name not in ("spec.md", "protocol.md"))
    named = re.findall(r"`(?:--set '?)?((\w+)\.[\w.]+)[ `=]", text)
    unknown = {key for key, table in named if table in tables and not is_key(key)}
    assert {key for key in unknown if not key.endswith((".safetensors", ".py"))} == set()


def test_every_key_in_a_block_of_toml_exists():
    def unknown(table, prefix=""):
        for name, value in table.items():
            if isinstance(value, dict) and name not in ("ranges", "categories"):
                yield from unknown(value, f"{prefix}{name}.")
            elif not is_key(prefix + name):
                yield prefix + name

    found = [code for one in PAGES for language, code, _ in blocks(one) if language == "toml"]
    assert len(found) > 10
    assert [key for code in found for key in unknown(tomllib.loads(code))] == []
