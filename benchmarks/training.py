"""Training throughput and peak memory beside transformers' Trainer: `python -m benchmarks.training DATA`.

DATA holds sst2/, dolly/ and multi30k/, each with a train.jsonl. Every contender gets a process of its own and the
same examples, model, dropout, clipping and precision. Throughput counts real tokens, after one step of warm-up.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.command import new_parser, table_head, table_row
from benchmarks.workspace import CHECKPOINTS
from fourfold.backends.machine import cores

CASES: dict[str, dict[str, Any]] = {
    "sst2": dict(objective="classify", source="distilbert/distilbert-base-uncased", batch_size=32),
    "dolly": dict(
        objective="next-token", source=CHECKPOINTS["smollm"], lora=16, batch_size=4, max_length=512, truncate=True
    ),
    "multi30k": dict(
        objective="seq2seq", architecture="encoder-decoder", column="en", target_column="de", batch_size=64
    ),
}
AUTO_CLASSES = {
    "classify": "AutoModelForSequenceClassification",
    "next-token": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
}
STEPS = {"sst2": 12, "dolly": 3, "multi30k": 12}

# How the Trainer is fed. All but the last take exactly our batches.
FEEDS = {
    "padded": "each batch padded to its longest",
    "split": "each batch sorted by length and accumulated in four parts",
    "flattened": "each batch packed into one row",
    "grouped": "the same examples regrouped by length",
}

Row = dict[str, Any]


class Finished(Exception):
    pass


def write_work(options: dict[str, Any], steps: int, workspace: Path) -> int:
    """Write our batches as the rows that transformers takes, and count the tokens of those that are timed."""
    from fourfold.training.job import prepare
    from fourfold.training.options import checked

    job = prepare(options["data"], False, checked({k: v for k, v in options.items() if k != "data"}), workspace)

    def row(example: Any) -> Row:
        tokens, targets = example.tokens.tolist(), example.targets.tolist()
        if example.scored is None:
            return {"input_ids": tokens, "label": targets[0]}
        if example.source is not None:
            return {"input_ids": example.source.tolist(), "labels": targets}
        labels = dict(zip((example.scored + 1).tolist(), targets, strict=True))
        return {"input_ids": tokens + targets[-1:], "labels": [labels.get(at, -100) for at in range(len(tokens) + 1)]}

    batches = [job.training.batch(step, job.batch_size, 0) for step in range(steps + 1)]
    work = {"options": options, "model": str(job.student.checkpoint.folder), "rate": job.learning_rate}
    work["batches"] = [[row(example) for example in batch] for batch in batches]
    (workspace / "work.json").write_text(json.dumps(work))
    return sum(len(example) for batch in batches[1:] for example in batch)


def with_fourfold(work: dict[str, Any], out: str, tick: Callable[[], None]) -> None:
    import fourfold

    def on_step(progress: Any) -> None:
        tick()
        if progress.step == len(work["batches"]):
            raise Finished

    with suppress(Finished):
        fourfold.train(out, **work["options"], validation=False, on_step=on_step, save_every=10**9)


def with_trainer(work: dict[str, Any], out: str, tick: Callable[[], None], feed: str, compiled: bool) -> None:
    import torch
    import transformers

    from fourfold.training.world import World

    options, batches = work["options"], work["batches"]
    device, size = options["device"], options["batch_size"]
    model = getattr(transformers, AUTO_CLASSES[options["objective"]]).from_pretrained(
        work["model"], dtype=torch.float32
    )
    model.config.use_cache = False
    if rank := options.get("lora"):
        import peft

        settings = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        model = peft.get_peft_model(model, settings)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work["model"], padding_side="right")
    if feed == "flattened":
        collator = transformers.DataCollatorWithFlattening()
    elif options["objective"] == "classify":
        collator = transformers.DataCollatorWithPadding(tokenizer)
    else:
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)

    def by_length(rows: list[Row]) -> list[Row]:
        return sorted(rows, key=lambda row: len(row["input_ids"]))

    rows = [row for batch in batches for row in by_length(batch)]
    parts = 4 if feed == "split" else 1

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            tick()

    arguments = transformers.TrainingArguments(
        out,
        max_steps=len(batches),
        per_device_train_batch_size=size // parts,
        gradient_accumulation_steps=parts,
        train_sampling_strategy="sequential",
        learning_rate=work["rate"],
        weight_decay=0.01,
        optim="adamw_torch_fused",
        bf16=World(torch.device(device)).has_bfloat16(),
        torch_compile=compiled,
        use_cpu=device == "cpu",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    dataset = rows[:size] + by_length(rows[size:]) if feed == "grouped" else rows
    transformers.Trainer(model, arguments, collator, dataset, callbacks=[Clock()]).train()


def measure(workspace: Path, contender: str, cpu_time: bool) -> None:
    """In the contender's own process."""
    import torch

    work, times, others = json.loads((workspace / "work.json").read_text()), [], []
    on_gpu = work["options"]["device"] != "cpu"
    torch.set_num_threads(threads := work["options"]["threads"])

    def tick() -> None:
        if on_gpu:
            torch.cuda.synchronize()
        times.append(time.process_time() if cpu_time else time.perf_counter())
        others.append(machine.Interference(threads))  # the first covers all the timed steps

    out = str(workspace / f"out-{contender}")
    if contender == "fourfold":
        with_fourfold(work, out, tick)
    else:
        with_trainer(work, out, tick, contender.removesuffix("+compile"), contender.endswith("+compile"))
    memory = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else machine.peak_memory_mb()
    print(json.dumps([times[-1] - times[0], memory, others[0].cores()]))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    feeds = [*FEEDS, *(f"{feed}+compile" for feed in FEEDS)]
    parser.add_argument("--feeds", nargs="*", choices=feeds, default=list(FEEDS), help=str(FEEDS))
    parser.add_argument("--steps", type=int, help="that are timed")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine: one thread, and its CPU time")
    parser.add_argument("--options", type=json.loads, default={}, help="of fourfold.train, as JSON, for every case")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.contender:
        return measure(given.data, given.contender, given.cpu_time)
    threads = 1 if given.cpu_time else cores()
    print(f"{machine.cpu_name()}, {given.device}, threads: {threads}\n")
    print(table_head(["Case", "Contender"], ["Tokens/s", "Peak MB", "fourfold's speed", "Cores lost to others"]))
    for case in given.cases:
        options = CASES[case] | {"data": str(given.data / case / "train.jsonl"), "device": given.device}
        options |= {"threads": threads, **given.options}
        packs = options["objective"] == "next-token"  # without FlashAttention, transformers packs only decoders
        with tempfile.TemporaryDirectory() as workspace:
            tokens, ours = write_work(options, given.steps or STEPS[case], Path(workspace)), None
            for contender in ["fourfold", *(feed for feed in given.feeds if packs or "flattened" not in feed)]:
                command = [sys.executable, "-m", "benchmarks.training", workspace, "--contender", contender]
                done = subprocess.run(command + ["--cpu-time"] * given.cpu_time, capture_output=True, text=True)
                if done.returncode:
                    raise SystemExit(done.stderr)
                seconds, memory, others = json.loads(done.stdout.splitlines()[-1])
                ours, name = ours or seconds, contender if contender == "fourfold" else f"Trainer, {contender}"
                figures = f"{tokens / seconds:,.0f}", f"{memory:,.0f}", f"{seconds / ours:.2f}x", f"{others:.2f}"
                print(table_row(case, name, *figures), flush=True)


if __name__ == "__main__":
    main()
