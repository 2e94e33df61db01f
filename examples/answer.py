"""An instruction-tuned encoder-decoder writes its answer, which need not be in the context."""

import fourfold

model = fourfold.load("google/flan-t5-small")
context = "The ferry leaves the island at noon and reaches Lisbon three hours later."
for question in ("When does the ferry leave?", "Does the ferry go to Lisbon?"):
    (answer,) = model.answer(question, context)
    print(f"{question} {answer.text} ({answer.score:.2f}, characters {answer.start} to {answer.end})")
