"""A decoder predicts each token from those before it."""

import fourfold

model = fourfold.load("HuggingFaceTB/SmolLM2-135M-Instruct")
prompt = "The capital of France is"
print(prompt + model.generate(prompt, max_tokens=12, temperature=0).text)
