"""A call's path: identify, bound the cost, admit, relay, read usage, settle."""
