"""Puts the cause first, and drops what only follows from it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nbmem.records.finding import SEVERITIES, Finding
from nbmem.rules.catalogue import catalogue


class Lead(NamedTuple):
    """A finding that has yet to be weighed against the others."""

    finding: Finding
    echo: bool = False
    place: tuple[int, int] = (0, 0)  # the passage and the offset in it; live evidence comes before any text


def ranked(leads: Sequence[Lead]) -> list[Finding]:
    """Gravest first, then what was seen before what is forecast, then in the order of the text."""
    errors = [lead for lead in leads if lead.finding.severity == "error" and not lead.finding.predicted]
    kept = [lead for lead in leads if not any(_explains(cause, lead) for cause in errors)]
    return [lead.finding for lead in sorted(kept, key=_rank)]


def _rank(lead: Lead) -> tuple[int, ...]:
    finding, (passage, offset) = lead.finding, lead.place
    vague = bool(catalogue()[finding.rule].rule.gives_way_to)
    return SEVERITIES.index(finding.severity), finding.predicted, lead.echo, passage, vague, offset


def _explains(cause: Lead, other: Lead) -> bool:
    if cause.finding.rule == other.finding.rule or _gives_way(cause.finding, other.finding):
        return False
    return _gives_way(other.finding, cause.finding) or (other.echo and not cause.echo)


def _gives_way(vague: Finding, better: Finding) -> bool:
    rules = catalogue()
    names = rules[vague.rule].rule.gives_way_to
    return better.rule in names or (
        rules[better.rule].family in names and vague.rule not in rules[better.rule].rule.gives_way_to
    )
