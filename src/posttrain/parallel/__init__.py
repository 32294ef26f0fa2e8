"""How ranks divide a model and its tokens: FSDP2 with replicas, context parallelism and expert parallelism."""
