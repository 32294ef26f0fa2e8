"""Reads the rows of users' files and data sets."""
