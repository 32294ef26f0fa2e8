"""What every recipe shares: prompts, the optimizer step, metrics and the run's folder."""
