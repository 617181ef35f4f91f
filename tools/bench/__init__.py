"""The benchmark: a module for each script, and `timing` for what they share."""
