"""Runs a row's tests on code, in a sandbox. As an attribute of `rewards`, this name is the reward."""
