"""An encoder reads the whole sentence at once, so "not" can change what "bad" means."""

import fourfold

model = fourfold.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
for label in model.classify("This movie was not bad at all !"):
    print(f"{label.label} {label.score:.3f}")
