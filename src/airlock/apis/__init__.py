"""One module per wire API. Each knows how to bound a request, cap its output and read its usage."""
