"""Products with weights that are read as a checkpoint stores them: row by row, in FP4, FP8 or floats.

Nothing is repacked, so the weights can stay in a mapped file that is larger than memory.
"""
