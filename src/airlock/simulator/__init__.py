"""A provider that needs no key and no network. It keeps its own bill and limits, so it can judge Airlock's."""
