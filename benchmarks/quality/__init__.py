"""Scores on public data sets: the same rows through transformers, and through fourfold in float32 and int8."""
