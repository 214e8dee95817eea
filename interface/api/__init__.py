"""The public functions. Importing them loads no numerical library."""
