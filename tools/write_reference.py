"""Rewrites the generated parts of docs/spec.md and docs/commands.md from the code.

python tools/write_reference.py
"""

import inspect
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import typer

from hushfed.cli import app
from hushfed.spec.checking import keys
from hushfed.spec.json_schema import Entry, entries
from hushfed.spec.kinds import described, sections, table_of
from hushfed.spec.rules import RULES

DOCS = Path(__file__).parents[1] / "docs"
PART = re.compile(r"(<!-- (\w+): written by tools/write_reference.py -->\n).*?(<!-- end -->)", re.S)
# The flags that most commands share, which the page describes above them.
SAID_ONCE = (
    "Change a key; KEY= removes it. Repeatable.",
    "Print one JSON object and nothing else.",
)


def table(header: str, rows: Iterable[Iterable[str]]) -> str:
    columns = header.title().split()
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (columns, *rows)]
    head, *body = (f"| {line} |" for line in lines)
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def spec_keys() -> Iterator[str]:
    said = {}  # What the key that leads to a table says of it.
    for prefix, section in sections():
        name = prefix.rstrip(".")
        if not name:
            yield "## Top level"
        elif "." in name:
            yield f"### `[[{name[:-2]}]]`" if name.endswith(".0") else f"### `[{name}]`"
        else:
            yield f"## {name.replace('_', ' ').capitalize()}"
        if name:
            yield from filter(None, [said[prefix], inspect.cleandoc(section.__doc__ or "")])
        rows = []
        for key in entries(section):
            if inner := table_of(key.kind):
                said[f"{prefix}{key.name}.{inner[1]}"] = key.meaning
            else:
                rows.append(
                    [f"`{prefix}{key.name}`", described(key.kind), default(key), key.meaning]
                )
        if rows:
            yield table("key takes default meaning", rows)


def default(key: Entry) -> str:
    if key.required:
        return "required"
    plain = "none" if key.default is None else f"`{json.dumps(key.default, ensure_ascii=False)}`"
    return key.default_in_words or plain


def refusals() -> Iterator[str]:
    names = "|".join(map(re.escape, sorted((k for k in keys() if "." in k), key=len, reverse=True)))
    code = re.compile(rf"`[^`]*`|\b(?:{names})\b|\[+[a-z_.]+\]+")

    def marked(message: str) -> str:
        general = re.sub(r"\{[^{}]+\}", "…", message)
        return code.sub(lambda found: f"`{found[0].strip('`')}`", general)

    rows = ([f"`{rule.code}`", marked(rule.why), marked(rule.fix)] for rule in RULES)
    yield table("code why fix", rows)


def commands(command: Any = None, path: str = "hushfed") -> Iterator[str]:
    command = command or typer.main.get_command(app)
    inner = getattr(command, "commands", {})
    if shown := [param for param in command.params if not param.hidden]:
        yield f"### `{path}`"
        yield f"`{' '.join([path, *map(usage, shown), *['COMMAND'] * bool(inner)])}`"
        yield inspect.cleandoc(command.help or "")
        if own := [param for param in shown if meaning(param) not in SAID_ONCE]:
            yield table("argument meaning", ([f"`{spelling(p)}`", meaning(p)] for p in own))
    for name, subcommand in inner.items():
        yield from commands(subcommand, f"{path} {name}")


def spelling(param: Any) -> str:
    value = param.metavar or param.name.upper()
    if param.param_type_name == "argument":
        return value
    flag = " / ".join(param.opts + param.secondary_opts)
    return flag if param.is_flag else f"{flag} {value}"


def usage(param: Any) -> str:
    return (spelling(param) if param.required else f"[{spelling(param)}]") + "..." * param.multiple


def meaning(param: Any) -> str:
    has_default = param.default is not None and not isinstance(param.default, bool)
    return (param.help or "") + (f" Default: `{param.default}`." if has_default else "")


def pages() -> dict[Path, str]:
    parts = {"keys": spec_keys, "refusals": refusals, "commands": commands}

    def filled(found: re.Match[str]) -> str:
        return "\n".join([found[1], "\n\n".join(parts[found[2]]()), "", found[3]])

    paths = (DOCS / "spec.md", DOCS / "commands.md")
    return {path: PART.sub(filled, path.read_text(encoding="utf-8")) for path in paths}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
