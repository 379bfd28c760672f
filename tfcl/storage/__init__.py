"""The model directory: its manifest, its data files and the migration of earlier formats."""
