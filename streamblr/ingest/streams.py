"""Summarising a unit of an input that cannot be read a second time."""

from dataclasses import replace

from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.io.table import Unit


def summary_of(design: Design, unit: Unit) -> SteppedSummary:
    return SteppedSummary.of(design, unit.chunks())


def before_time(unit: Unit, limit: float) -> Unit:
    """The same unit, in which a row is bad from that time on."""
    return replace(unit, selection=replace(unit.selection, time_limit=limit))
