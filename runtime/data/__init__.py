"""A table of cells to a study of typed events."""
