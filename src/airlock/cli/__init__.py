"""The `airlock` command. Each subcommand imports what it needs, so that all of them start fast."""
