"""What FP8 costs a published model, in perplexity."""
