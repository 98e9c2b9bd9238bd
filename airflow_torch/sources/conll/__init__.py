"""CoNLL: a token to a line, and a blank line after each sentence."""
