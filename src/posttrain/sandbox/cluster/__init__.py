"""Sandboxes on many hosts: the edge as a detached Ray actor on each node, and a directory of which has which name."""
