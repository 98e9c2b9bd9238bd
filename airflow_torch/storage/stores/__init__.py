"""The few calls that a Location makes on a remote store, as each kind of store needs them made."""
