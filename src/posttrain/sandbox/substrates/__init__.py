"""The four ways to run a sandbox, behind the interface in base.py."""
