"""Programs that are sent into a sandbox as source. They use the standard library alone, and are never run outside."""
