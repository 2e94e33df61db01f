"""Rows in and rows out, in constant memory. Nothing here knows about models."""
