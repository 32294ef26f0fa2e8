"""What a layer's attention computes, and attention over packed sequences for training."""
