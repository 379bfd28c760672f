"""Converts what earlier formats stored to the current format."""
