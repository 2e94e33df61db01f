"""The kernels of DeepSeek-V4.1. Each file answers to the ops in the file of the same name in `model/deepseek/`."""
