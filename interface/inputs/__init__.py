"""What a caller passes: arguments, a spec and a dataset, each checked."""
