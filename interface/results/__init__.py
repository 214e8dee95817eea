"""What the API returns."""
