"""The mechanisms of DeepSeek-V4.1."""
