"""Every decision Airlock makes, as functions of records and the time. Nothing here does I/O or reads a clock."""
