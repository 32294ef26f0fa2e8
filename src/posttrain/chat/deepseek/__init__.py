"""DeepSeek-V4's format: DSML tool calls, interleaved thinking and Quick Instruction."""
