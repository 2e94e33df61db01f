"""Each objective turns records into examples. What a model then does with them is the same for all."""
