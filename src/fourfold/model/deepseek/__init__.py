"""DeepSeek-V4.1, a file for each mechanism. `layer.py` puts them together, and is the place to start reading.

streams.py      hyper-connections: the residual state is several vectors
attention.py    one softmax over a window and a few selected entries
compressor.py   writes the global entries, one for each group of tokens
indexer.py      selects the entries that a token attends to
entries.py      the rotation and the rounding of every cached row
router.py       chooses each token's experts
engram.py       a table that the last few tokens address
dspark.py       the drafter
"""

from fourfold.model.deepseek import compressor, dspark, layer

__all__ = ["compressor", "dspark", "layer"]
