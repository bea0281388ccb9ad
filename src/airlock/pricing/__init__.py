"""What a call could cost, and what it did."""
