"""Finding, reading and writing tables."""
