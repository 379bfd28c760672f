"""Summaries of samples that take more data, and the classifiers derived from them."""
