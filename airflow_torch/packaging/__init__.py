"""Users' code: how it is identified, and how it reaches other processes."""
