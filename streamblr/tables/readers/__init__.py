"""File formats and in-memory tables behind one interface."""
