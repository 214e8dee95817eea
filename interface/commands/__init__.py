"""The commands. Each is a thin call of the API, and imports only what it needs."""
