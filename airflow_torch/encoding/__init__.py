"""From Arrow columns to arrays: fitted features, transforms and packing."""
