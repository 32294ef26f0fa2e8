"""The program inside a sandbox. It starts with every sandbox, so it imports only the lightest standard modules."""
