"""A model with its data, for another tool."""
