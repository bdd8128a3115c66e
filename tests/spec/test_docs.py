"""The manual names every key, rule, command and public name, and its examples run."""

import re
import runpy
import shlex
import shutil
from importlib.resources import files
from pathlib import Path

import pytest

import hushfed
from hushfed.spec.kinds import sections, table_of
from hushfed.spec.reference import entries

DOCS = Path(__file__).parents[2] / "docs"


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def rows(text):
    """The second cell of each table row, by the code in its first."""
    return dict(re.findall(r"^\| `([\w.-]+)[^|]*\| ([^|]*) \|", text, re.MULTILINE))


def examples(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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


def test_the_example_spec_plans_and_runs_with_the_example_factory(cli):
    shutil.copy(files("hushfed") / "demo" / "doctor-visits.csv", ".")
    Path("spec.toml").write_text(*examples("spec.md", "toml"))
    Path("model.py").write_text(*examples("spec.md", "python"))
    assert cli("plan", "spec.toml").status == 0
    model = {"factory": "model.py:build", "loss": "model.py:smoothed"}
    spec = hushfed.load_spec("spec.toml", {"model": model, "privacy": None, "training.rounds": 1})
    assert hushfed.simulate(spec).summary["rounds"]["completed"] == 1


def test_the_example_commands_run(cli):
    demo, *lines = "".join(examples("commands.md", "sh")).splitlines()
    assert demo == "hushfed demo --out demo"  # It has its own test; the rest need only its data.
    shutil.copytree(files("hushfed") / "demo", "demo")
    for line in lines:
        done = cli(*shlex.split(line)[1:])
        assert done.status == 0, f"{line}: {done.err}"


def test_the_python_examples_run():
    names = {}
    exec("".join(examples("python.md", "python")), names)
    assert names["result"].summary["rounds"]["completed"] == 5
