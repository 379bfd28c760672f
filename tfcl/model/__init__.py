"""A fitted model, its predictor and history, and operations on it."""
