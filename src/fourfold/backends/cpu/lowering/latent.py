"""The attention of a decoder that was converted to read one global cache."""
