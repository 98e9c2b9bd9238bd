"""What this process needs of its operating system. Standard library only."""
