"""The client's side. It is written once, as coroutines; ../link.py says how they also run without a loop."""
