"""Tables whose own log says which files and rows count. Their libraries read the log, and we the files."""
