"""What is written to disk: run folders and specs."""
