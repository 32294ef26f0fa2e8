"""Computing in FP8 with MXFP4 weights: the linear layer, and a report on its headroom."""
