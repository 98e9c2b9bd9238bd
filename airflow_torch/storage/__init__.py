"""Files on any store, and temporary folders and file locks on this host."""
