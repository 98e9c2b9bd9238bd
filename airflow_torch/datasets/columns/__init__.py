"""Column types, and the way from Arrow columns to arrays."""
