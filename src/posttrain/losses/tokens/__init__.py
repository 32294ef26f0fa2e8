"""Losses that depend on the logits only through one token's log-probability."""
