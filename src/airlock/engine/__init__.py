"""Gathers operations into batches, runs the rules over them in one transaction, and keeps the wait queue."""
