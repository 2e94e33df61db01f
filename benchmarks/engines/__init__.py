"""One adapter for each engine. An adapter is imported only in its own process and environment."""
