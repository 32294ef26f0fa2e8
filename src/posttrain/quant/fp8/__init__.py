"""MXFP4 values in FP8: the format, the linear layer that multiplies in it, and a report on its headroom."""
