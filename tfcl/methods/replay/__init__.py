"""Methods that mix stored or generated samples of old classes into each new task."""
