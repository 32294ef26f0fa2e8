"""Rollouts that survive interruption."""
