"""From a checkpoint where it lies to a model, one weight group at a time."""
