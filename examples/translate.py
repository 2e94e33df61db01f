"""An encoder-decoder reads the source whole, then writes the target token by token."""

import fourfold

model = fourfold.load("google-t5/t5-small")
for target in ("fr", "de"):
    print(model.translate("The cat sleeps", source="en", target=target).text)
