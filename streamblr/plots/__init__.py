"""Figures of a snapshot, for `Model.plot` and the report. They need matplotlib."""
