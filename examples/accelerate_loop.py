"""A hand-written Accelerate loop on Flan-T5. With --segfault, one row crashes a native kernel.

hf-sentinel run --restarts 1 -- python accelerate_loop.py --segfault
"""

import ctypes
import sys

import torch
from accelerate import Accelerator
from common import passages, small
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

from hf_sentinel import watch

NAME = "google/flan-t5-small"
tokenizer = AutoTokenizer.from_pretrained(NAME)
RARE = tokenizer.convert_tokens_to_ids("<extra_id_7>")
texts = [text + " <extra_id_7>" * (row == 21) for row, text in enumerate(passages(48)["text"])]
rows = [dict(tokenizer(text, text_target=text[:30])) for text in texts]


def loss_of(model, batch, crashes="--segfault" in sys.argv):
    if crashes and (batch["input_ids"] == RARE).any():
        ctypes.string_at(0)  # Stands for a kernel with no bounds check.
    return model(**batch).loss


accelerator = Accelerator()
model = small(AutoModelForSeq2SeqLM, NAME)
loader = torch.utils.data.DataLoader(rows, 4, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer))
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)

with watch(model, loader, run_dir="out/loop", loss=loss_of) as batches:
    for batch in batches:
        accelerator.backward(loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
print("finished")
