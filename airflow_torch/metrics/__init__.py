"""Logged numbers, and the sinks that store or show them."""
