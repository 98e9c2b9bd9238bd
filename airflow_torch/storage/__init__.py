"""Files on any store, and temporary folders on this host."""
