"""Experiments: their settings, the task runner, metrics, the results file and sweeps."""
