"""The lower and upper baselines for continual methods."""
