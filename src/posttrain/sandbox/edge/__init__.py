"""The process that owns a host's sandboxes and their logs, so that both outlive any client."""
