"""Running torchrun on a node, and watching it."""
