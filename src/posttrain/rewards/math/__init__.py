"""Reads and compares the answers of the `math` reward. As an attribute of `rewards`, that name is the reward."""
