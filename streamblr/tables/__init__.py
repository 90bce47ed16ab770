"""Named columns: sources, readers, terms, levels, groups and the Model."""
