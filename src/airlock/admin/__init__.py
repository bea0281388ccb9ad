"""The admin API and the metrics: views of the store, and the operator's actions on it."""
