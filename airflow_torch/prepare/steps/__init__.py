"""The steps of a build: transform, fit and encode. Each skips the units that are stored."""
