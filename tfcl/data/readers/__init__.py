"""Readers of data sets and inputs: files, directories and downloads."""
