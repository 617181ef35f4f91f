"""Whole jobs on top of the scripts. Each runs as `python -m tools.NAME`, and nothing imports them."""
