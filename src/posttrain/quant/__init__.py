"""MXFP4 from training to deployment."""
