"""From shards to batches: the lane plan, the reader and the loader."""
