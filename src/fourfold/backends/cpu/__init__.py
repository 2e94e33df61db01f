"""The native CPU backend: a captured plan, run by a team of threads on kernels generated for this processor."""
