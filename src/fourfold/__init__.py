"""One engine for encoder, decoder, encoder-decoder and causal encoder-decoder transformers."""
