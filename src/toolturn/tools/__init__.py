"""Tools: definitions out, arguments in, results out."""
