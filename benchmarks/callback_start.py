"""What a default Sentinel() adds before the first pass, with a model and 10,000 stored rows that it has never seen.

Each run is a fork of a process that has the libraries and the model, and has not imported hf_sentinel. It is timed from
that import to the first call of the model, beside a fork that builds and starts the same trainer without Sentinel.

python -m benchmarks.callback_start [CASE ...] [--rounds 3]
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
import traceback
from functools import partial
from multiprocessing import Pipe
from pathlib import Path

import datasets
import numpy as np
import peft
import torch
import transformers as hf
from accelerate import init_empty_weights
from trl import SFTConfig, SFTTrainer

from benchmarks import chat

ROWS, SMALL = 10_000, "HuggingFaceTB/SmolLM2-135M-Instruct"
ARGUMENTS = {"per_device_train_batch_size": 8, "use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True}


def small():
    return hf.AutoModelForCausalLM.from_pretrained(SMALL)


def large(*, lora):
    """Build Qwen2.5-7B. Its weights all lie in the same gigabyte of random values, so that it fits this machine."""
    config = hf.Qwen2Config(
        vocab_size=152064, hidden_size=3584, intermediate_size=18944, num_hidden_layers=28, num_attention_heads=28,
        num_key_value_heads=4, max_position_embeddings=131072, name_or_path="Qwen2.5-7B",
    )  # fmt: skip
    with init_empty_weights():
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    bits = np.random.default_rng(0).bit_generator.random_raw(152064 * 3584 // 4 + 1000).view(np.uint16)
    bits &= 0x80FF
    bits |= 0x3C00  # As bfloat16 these are values of about a hundredth, of either sign.
    weights = {
        name: torch.from_numpy(bits[4 * at :][: one.numel()]).view(one.dtype).view(one.shape)
        for at, (name, one) in enumerate(model.state_dict().items())
    }
    model.load_state_dict(weights, assign=True)
    adapter = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapter) if lora else model


def token_rows(tokenizer, folder):
    rng = np.random.default_rng(0)
    lengths = rng.integers(64, 512, ROWS)
    ids = [np.append(rng.integers(20, len(tokenizer), length), tokenizer.eos_token_id) for length in lengths]
    columns = {"input_ids": ids, "attention_mask": list(map(np.ones_like, ids)), "labels": ids}
    datasets.Dataset.from_dict(columns).save_to_disk(folder)
    return datasets.load_from_disk(folder)


def conversations(tokenizer, folder):
    chat.write(path := folder / "chats.jsonl", ROWS)
    return datasets.Dataset.from_json(str(path), cache_dir=folder)


def stock(folder, model, tokenizer, **parts):
    arguments, collator = hf.TrainingArguments(folder, **ARGUMENTS), hf.DataCollatorForSeq2Seq(tokenizer)
    return hf.Trainer(model, arguments, collator, processing_class=tokenizer, **parts)


def sft(folder, model, tokenizer, **parts):
    return SFTTrainer(model, SFTConfig(folder, **ARGUMENTS), processing_class=tokenizer, **parts)


CASES = {
    "135M": (small, stock, token_rows),
    "135M-sft": (small, sft, token_rows),
    "135M-sft-chat": (small, sft, conversations),
    "7B": (partial(large, lora=False), stock, token_rows),
    "7B-lora": (partial(large, lora=True), stock, token_rows),
}


def clocks():
    """Return the time, and the processor time of this process and of the children that it has waited for."""
    return np.array([time.perf_counter(), sum(os.times()[:4])])


class FirstPass(hf.TrainerCallback):
    def __init__(self, report):
        self.report = report

    def on_step_begin(self, *_, **parts):
        next(part for part in parts.values() if isinstance(part, torch.nn.Module)).forward = self.report


def start(build, *, watched):
    """Return the seconds, and the processor seconds, from before the trainer is built until its first pass."""
    ours, theirs = Pipe()

    def report(**_):
        theirs.send(clocks() - started)
        os._exit(0)

    with tempfile.TemporaryDirectory() as folder:
        if not (child := os.fork()):
            try:
                os.environ["HF_SENTINEL_CACHE"] = f"{folder}/cache"
                gc.collect()  # This copies the pages of Python's objects, which a real run would not pay for.
                started, callbacks = clocks(), [FirstPass(report)]
                if watched:
                    from hf_sentinel import Sentinel

                    callbacks.append(Sentinel())
                build(f"{folder}/output", callbacks=callbacks).train()
            finally:
                traceback.print_exc()
                os._exit(1)
        theirs.close()
        os.waitpid(child, 0)
    return ours.recv()


def measure(name, rounds):
    make_model, make_trainer, make_rows = CASES[name]
    tokenizer = hf.AutoTokenizer.from_pretrained(SMALL)
    with tempfile.TemporaryDirectory() as folder:
        rows = make_rows(tokenizer, Path(folder))
        build = partial(make_trainer, model=make_model(), tokenizer=tokenizer, train_dataset=rows)
        start(build, watched=False)  # TRL's own preparation is cached from here on, and so adds no noise.
        times = [(start(build, watched=False), start(build, watched=True)) for _ in range(rounds)]
    plain = statistics.median(plain[0] for plain, _ in times)
    added, busy = np.median([watched - plain for plain, watched in times], axis=0)
    print(f"{name}: {added:+.2f} s on {plain:.2f} s; {busy:+.2f} s of processor time", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    datasets.disable_progress_bars()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for name in options.cases:
        measure(name, options.rounds)


if __name__ == "__main__":
    main()
