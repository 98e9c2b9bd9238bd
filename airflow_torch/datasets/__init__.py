"""The stored form of a dataset: manifest, shards and the atomic commit."""
