"""What differs between providers, as data, and the code that reads their errors and headers by it."""
