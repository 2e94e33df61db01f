"""Times fourfold beside transformers and the fastest CPU engines. See README.md in this folder."""
