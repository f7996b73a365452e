"""All that is done to a transformers model to train it, as one ordered list of transforms."""
