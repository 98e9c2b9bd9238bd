"""JSON: records, and the columns that hold them all."""
