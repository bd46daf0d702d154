"""The one widget that a kernel keeps alive. Importing this loads ipywidgets.

A widget is never the only copy of anything. The static output before it has the same chart and table, and
the widget hides them for just as long as it is itself on screen.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from nbmem.faults import shield
from nbmem.ipython.slot import NOTHING, Slot
from nbmem.records.report import ReportData
from nbmem.records.timeline import Timeline
from nbmem.render.payload import payload
from nbmem.render.widget import TimelineWidget

_SHARE = 0.02  # of the running cell's time, that updates may take
_FASTEST, _SLOWEST = 0.2, 2.0  # seconds between updates


class LiveWidget:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._widget: TimelineWidget | None = None
        self._slot: Slot | None = None
        self._feeder: threading.Thread | None = None
        self._ended = threading.Event()
        self.following: str | None = None  # the label of the running cell

    def follow(self, label: str, source: str, snapshot: Callable[[], Timeline]) -> None:
        """Draw a cell while it runs."""
        self.retire()
        widget = self.show(payload([ReportData("memtrack", label, source)], "running"))
        self.following, self._ended = label, threading.Event()
        arguments = (widget, label, source, snapshot, self._ended)
        self._feeder = threading.Thread(target=_feed, args=arguments, name="nbmem-widget", daemon=True)
        self._feeder.start()

    def leave(self) -> None:
        """Stop following, and take the widget off the screen, so that `show` can put it after the report."""
        feeder, slot, self._feeder, self._slot, self.following = self._feeder, self._slot, None, None, None
        self._ended.set()
        try:
            if feeder is not None and feeder.is_alive():
                feeder.join(timeout=2)
        finally:
            if slot is not None:
                slot.clear()

    def show(self, data: str) -> TimelineWidget:
        widget = self._widget = self._widget or TimelineWidget(data=data)
        widget.data = data
        # anywidget's metadata is what makes Colab load it. Viewers without widgets are to show nothing here.
        view, metadata = widget._repr_mimebundle_() or ({}, {})
        self._slot = Slot(self._shell, view | NOTHING, metadata)
        return widget

    def retire(self) -> None:
        widget, self._widget = self._widget, None
        try:
            self.leave()
        finally:
            if widget is not None:
                widget.close()


def _feed(
    widget: TimelineWidget, label: str, source: str, snapshot: Callable[[], Timeline], ended: threading.Event
) -> None:
    pause, sampled = _FASTEST, False
    with shield("the live widget"):
        while not ended.wait(pause):
            before = time.thread_time()
            timeline = snapshot()
            if ended.is_set() or (sampled and not timeline.series):
                return  # the measurement is over, perhaps with no report to follow
            sampled = bool(timeline.series)
            seconds = time.time() - timeline.started
            report = ReportData("memtrack", label, source, seconds=seconds, timeline=timeline)
            widget.data = payload([report], "running")
            # A long cell's chart changes by less than a pixel in each of its seconds.
            pause = max((time.thread_time() - before) / _SHARE, min(_SLOWEST, max(_FASTEST, seconds / 100)))
