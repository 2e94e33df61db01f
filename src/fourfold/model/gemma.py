"""The mechanisms of Gemma 3n and Gemma 4."""
