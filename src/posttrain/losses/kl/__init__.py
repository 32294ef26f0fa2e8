"""How `posttrain.losses.divergence` computes the KL and the other divergences."""
