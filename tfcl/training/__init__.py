"""The compiled training loop, and its batches, random keys, optimizer, state and devices."""
