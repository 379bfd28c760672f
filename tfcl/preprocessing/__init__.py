"""Fitted transformations from samples to the feature rows that a method receives."""
