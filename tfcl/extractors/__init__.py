"""Frozen networks that turn raw samples into features, their pre-training and their cache."""
