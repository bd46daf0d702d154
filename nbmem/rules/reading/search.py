"""Looks for every rule's signs in a text, and asks the rules to read them."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nbmem.faults import shield
from nbmem.records.evidence import Evidence
from nbmem.rules.catalogue import catalogue
from nbmem.rules.ranking import Lead
from nbmem.rules.reading.cleaning import capped, cleaned, unwrapped
from nbmem.rules.reading.passages import Passage, passages, source_spans, windows
from nbmem.rules.reading.patterns import Letters, compiled
from nbmem.rules.rule import Reading, Sighting, Sign

# Outside a traceback, this much text around a match stands in for it.
_BEFORE, _AFTER = 6000, 1500
_REMEMBERED = 10_000  # passages, so that a repeated one is read once
_MOST_TRIES = 8  # matches in one passage that a rule may turn down

_NOTEBOOK = re.compile(
    r"Cell\s*In\s*\[|Input\s*In\s*\[|<ipython-input-|ipykernel[_/\\]|ipython-input-\d|\.ipynb|<cell line: "
    r"|'__main__'\s*\((?:built-in|<class\s*'_frozen_importlib\.BuiltinImporter)"
)
_SCRIPT = re.compile(r'\.py",\s*line\s*\d{1,7},\s*in\s*<module>')


class _Wanted(NamedTuple):
    rule: str
    sign: Sign
    reading: Reading


class Search:
    """One pass over one text. Each rule is reported once, from its first sign that is no echo."""

    def __init__(
        self, evidence: Evidence, *, skip: Iterable[str] = (), assume_notebook: bool = False
    ) -> None:
        self._evidence = evidence
        self._notebook = True if assume_notebook else None
        left_out = {*skip, *evidence.settings.ignore}
        self._wanted = [
            _Wanted(name, sign, reading)
            for name, entry in catalogue().items()
            if name not in left_out
            for sign, reading in entry.rule.readings
        ]
        self._leads: dict[str, Lead] = {}
        self._seen: set[int] = set()
        self._count = 0

    def through(self, pieces: Iterable[str]) -> list[Lead]:
        for window in windows(pieces):
            # Escaped letters are unknown until the window is cleaned.
            possible = (
                self._wanted if "\\u" in window else self._possible(self._wanted, Letters(window, raw=True))
            )
            if possible:
                self._read_window(cleaned(window), possible)
        return list(self._leads.values())

    def _possible(self, among: list[_Wanted], letters: Letters) -> list[_Wanted]:
        return [
            wanted
            for wanted in among
            if self._is_open(wanted)
            and letters.may_match(wanted.sign.pattern)
            and (wanted.sign.near is None or letters.may_match(wanted.sign.near))
        ]

    def _is_open(self, wanted: _Wanted) -> bool:
        lead = self._leads.get(wanted.rule)
        return lead is None or (lead.echo and not wanted.sign.echo)

    def _read_window(self, text: str, possible: list[_Wanted]) -> None:
        possible = self._possible(possible, Letters(text))
        if not possible:
            return
        if not self._notebook and _NOTEBOOK.search(text):
            self._notebook = True
        elif self._notebook is None and _SCRIPT.search(text):
            self._notebook = False
        for passage in passages(text):
            self._count += 1
            if passage.text.strip() and self._is_new(passage):
                self._read_passage(passage, self._possible(possible, Letters(passage.text)))

    def _is_new(self, passage: Passage) -> bool:
        if len(self._seen) >= _REMEMBERED:
            self._seen.clear()
        before = len(self._seen)
        self._seen.add(hash(passage))
        return len(self._seen) > before

    def _read_passage(self, passage: Passage, possible: list[_Wanted]) -> None:
        if not possible:
            return
        evidence = self._evidence
        if evidence.notebook is None:
            evidence = dataclasses.replace(evidence, notebook=self._notebook)
        for text in dict.fromkeys([capped(passage.text), capped(unwrapped(passage.text))]):
            view = _View(text, passage.is_traceback)
            for wanted in filter(self._is_open, possible):
                with shield(f"the rule {wanted.rule}"):
                    self._ask(wanted, view, evidence)

    def _ask(self, wanted: _Wanted, view: _View, evidence: Evidence) -> None:
        for match, context, start in itertools.islice(view.sightings(wanted.sign), _MOST_TRIES):
            groups = {name: _spaced(text) for name, text in match.groupdict().items() if text is not None}
            finding = wanted.reading(Sighting(_spaced(match[0]), groups, context, evidence, start))
            if finding is not None:
                self._leads[wanted.rule] = Lead(finding, wanted.sign.echo, (self._count, match.start()))
                return


class _View:
    """A passage, ready to be searched."""

    def __init__(self, text: str, is_traceback: bool) -> None:
        self._text, self._is_traceback = text, is_traceback

    def sightings(self, sign: Sign) -> Iterator[tuple[re.Match[str], str, int]]:
        """(match, context, its start there) for each match outside quoted code whose context fits."""
        text, at = self._text, 0
        while at < len(text) and (match := compiled(sign.pattern).search(text, at)):
            at = max(match.end(), match.start() + 1)
            if self._is_code(match):
                continue
            first = 0 if self._is_traceback else max(0, match.start() - _BEFORE)
            context = text if self._is_traceback else text[first : at + _AFTER]
            if _fits(sign, context):
                yield match, context, match.start() - first
            elif self._is_traceback:
                return
            else:
                at += _AFTER // 2  # a closer match has much the same surroundings

    @functools.cached_property
    def _code(self) -> list[tuple[int, int]]:
        return source_spans(self._text)

    def _is_code(self, match: re.Match[str]) -> bool:
        span = bisect.bisect(self._code, (match.start(), len(self._text))) - 1
        return span >= 0 and match.end() <= self._code[span][1]


def _fits(sign: Sign, context: str) -> bool:
    if sign.near is not None and not compiled(sign.near).search(context):
        return False
    return sign.unless is None or not compiled(sign.unless).search(context)


def _spaced(text: str) -> str:
    return " ".join(text.split())
