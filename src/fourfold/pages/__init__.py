"""Self-contained HTML pages, which work offline."""
