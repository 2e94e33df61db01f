"""The kernels, written in `language`. Each answers to the PyTorch op of the same name in `model/ops.py`.

A token's result never depends on its batch, its tile or the thread count: every sum here has one order.
"""
