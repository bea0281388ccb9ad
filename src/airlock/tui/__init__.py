"""The operator's console: a client of the admin API."""
