"""Every task and family through Python, the command line and HTTP, at three sizes, beside transformers."""
