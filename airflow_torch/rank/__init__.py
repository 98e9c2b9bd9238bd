"""What runs around the user's program in each rank. Standard library only, so any Python can load it."""
