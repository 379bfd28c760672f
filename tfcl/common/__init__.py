"""Errors, progress reports, atomic files, seeds and hardware queries, for every other package."""
