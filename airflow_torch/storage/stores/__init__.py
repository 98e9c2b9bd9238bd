"""A client for each kind of remote store, with the few calls that a Location makes."""
