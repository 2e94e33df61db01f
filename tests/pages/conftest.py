from browser import browser, visit  # noqa: F401
