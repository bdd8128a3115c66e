"""The report claims secure aggregation only where the masks were on."""

import re

import pytest
from toys import send

MASKED = {"secure_aggregation": {}, "aggregation.clip": 1.0}


@pytest.mark.parametrize(
    ("settings", "status", "words"),
    [
        ({}, "Not claimed", "There was no secure aggregation"),
        (MASKED, "Simulated", "no single update, as long as it follows the protocol"),
        (MASKED | {"secure_aggregation.masks": False}, "Not claimed", "no update is hidden"),
    ],
)
def test_the_second_commitment_says_what_ran(tmp_path, settings, status, words):
    send([0.5] * 8, settings, out=tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    card = re.search(r'<section id="hidden">.*?</section>', page, re.DOTALL)[0]
    assert f">{status}</p>" in card
    assert words in card
    assert ("no secure aggregation" in page) == (not settings)


def test_a_remedy_is_shown(tmp_path):
    send([[0.5, 0.25]] * 4, {"compression.bits": 8}, out=tmp_path)
    assert '<table id="remedies"' in (tmp_path / "report.html").read_text(encoding="utf-8")
