"""Sources as Spark DataFrames."""
