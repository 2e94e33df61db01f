"""Tools that examine a model, as opposed to using it."""
