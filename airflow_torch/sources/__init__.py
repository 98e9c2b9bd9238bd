"""Lists and parses users' files, in one way for every reader, and without Spark."""
