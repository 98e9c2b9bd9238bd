"""The node's disk cache of remote blocks."""
