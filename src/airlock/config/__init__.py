"""Reads the configuration once, and turns it into the frozen values that everything else is handed."""
