"""Makes a few minutes on a GPU count: python -m benchmarks --gpu-check"""

from pathlib import Path

ROOT = Path(__file__).parents[2]
