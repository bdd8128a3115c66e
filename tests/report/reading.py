"""A report's parts as plain text, without a browser."""

import html
import re


def source(folder):
    return (folder / "report.html").read_text(encoding="utf-8")


def text(markup):
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def part(folder, name):
    return text(re.search(rf'<(\w+) id="{name}".*?</\1>', source(folder), re.DOTALL)[0])


def status(folder, commitment):
    found = re.search(rf'id="{commitment}".*?"status">(.*?)</p>', source(folder), re.DOTALL)
    return text(found[1])


def observers(folder):
    return dict(
        re.findall(r'"observer \w+"><h3>(.*?)</h3><p class="status">(.*?)<', source(folder))
    )


def open_items(folder):
    """The command of each."""
    pattern = r'<li id="item-(\w+)" class="open">.*?<code class="command">(.*?)</code>'
    return {name: text(code) for name, code in re.findall(pattern, source(folder), re.DOTALL)}
