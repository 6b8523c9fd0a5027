"""The preflight of a run on 1, 2, 4 and 8 ranks, in processor time, as ratios to one rank.

python -m benchmarks.shared_scan [CASE ...] [--scale 0.1] [--ranks 1 2]

A rank's time includes its child processes. Where each rank has cores of its own, the preflight lasts about as long as
the slowest rank works. The target is that this does not grow with the ranks.
"""

import argparse
import json
import multiprocessing
import os
import socket
import tempfile
from pathlib import Path

import datasets
import psutil
import torch
import transformers as hf
import trl

from benchmarks import chat, scan
from hf_sentinel import Sentinel
from hf_sentinel.monitor import first_checks

SIZES = {"arrow": 100_000_000, "own-code": 100_000, "conversations": 20_000}
"""The first counts tokens, and the others rows."""
SETTINGS = {"max_steps": 1, "use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}


class Computed(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        ids = [(row * place + row // 50_000) % 50_000 for place in range(128)]
        return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids}


def prepare(case, size, folder):
    if case == "arrow":
        scan.make(size).save_to_disk(folder / "data")
    elif case == "conversations":
        rows = chat.write(folder / "chats.jsonl", size).read_text().splitlines()
        datasets.Dataset.from_list(list(map(json.loads, rows))).save_to_disk(folder / "data")


def trainer_of(case, size, folder):
    config = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2)
    model, output = hf.GPT2LMHeadModel(config), str(folder / f"out-{os.environ['WORLD_SIZE']}")
    settings = SETTINGS | ({"ddp_backend": "gloo"} if os.environ["WORLD_SIZE"] != "1" else {})
    rows = Computed(size) if case == "own-code" else datasets.load_from_disk(folder / "data")
    tokenizer, callbacks = hf.AutoTokenizer.from_pretrained(chat.MODEL), [Sentinel(scan_seconds=3600)]
    if case == "conversations":
        arguments = trl.SFTConfig(output, bf16=False, **settings)
        return trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks)
    collator = hf.DataCollatorForSeq2Seq(tokenizer)
    return hf.Trainer(model, hf.TrainingArguments(output, **settings), collator, rows, callbacks=callbacks)


def processor_seconds():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(member.cpu_times()[:4]) for member in family)


def one_rank(case, size, folder, environment, results):
    """Time the planning, which measures the model, and the checks. The process ends before it trains."""
    os.environ.update(environment)
    plan_class, run = first_checks.ScanPlan, first_checks.run_preflight
    marks = []

    def planned(*given, **named):
        marks.append(processor_seconds())
        return plan_class(*given, **named)

    def checked(plan, *given):
        marks.append(processor_seconds())
        report = run(plan, *given)
        assert report.ok and report.splits[0].checked == report.splits[0].rows, report
        results.put((marks[1] - marks[0], processor_seconds() - marks[1]))
        plan.ranks.any(False)
        os._exit(0)

    first_checks.ScanPlan, first_checks.run_preflight = planned, checked
    trainer_of(case, size, folder).train()
    raise RuntimeError("the preflight did not finish")


def on_ranks(count, case, size, folder):
    context = multiprocessing.get_context("fork")  # The imports are then paid for once.
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
    job |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    results = context.SimpleQueue()
    places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} if count > 1 else {} for rank in range(count)]
    ranks = [context.Process(target=one_rank, args=(case, size, folder, job | one, results)) for one in places]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    if any(rank.exitcode for rank in ranks):
        raise RuntimeError("a rank failed; see its output")
    return [results.get() for _ in ranks]


def main(cases, scale, counts):
    datasets.disable_progress_bars()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    for case in cases:
        size, alone = int(SIZES[case] * scale), None
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["HF_SENTINEL_CACHE"] = os.path.join(scratch, "cache")
            prepare(case, size, Path(scratch))
            for count in sorted({1, *counts}):
                times = on_ranks(count, case, size, Path(scratch))
                whole, checks = [sum(one) for one in times], [seconds for _, seconds in times]
                figures = max(whole), sum(whole), max(checks), sum(checks)
                alone = alone or figures
                told = [f"{seconds:.1f} s ({seconds / base:.2f}x)" for seconds, base in zip(figures, alone)]
                line = "{}, {:,}, on {}: slowest rank {}, all ranks {}; without measuring the model {} and {}"
                print(line.format(case, size, count, *told), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(SIZES)}")
    parser.add_argument("--scale", type=float, default=1, help="a factor on each dataset's size")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    options = parser.parse_args()
    main(options.cases or SIZES, options.scale, options.ranks)
