"""What the API returns. pandas is loaded only when a table is asked for."""
