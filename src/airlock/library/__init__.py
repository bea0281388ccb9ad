"""The gateway's engine, inside the caller's own process."""
