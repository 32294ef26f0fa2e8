"""A generative reward model, and the labelled rows that train it."""
