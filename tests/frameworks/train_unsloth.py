"""A run of Unsloth's own SFTTrainer on a stock model, in Unsloth's environment. It takes a YAML file of settings."""

import os
import sys

os.environ["UNSLOTH_ALLOW_CPU"] = "1"

import unsloth  # isort: skip
import datasets
import transformers
import trl
import unsloth.models.rl
import yaml

# Without a GPU, `import unsloth` leaves out these two steps.
unsloth.models.rl._patch_trl_rl_trainers("sft_trainer")
unsloth.trainer._patch_trl_trainer()

with open(sys.argv[1]) as file:
    settings = yaml.safe_load(file)
resume, fault = settings.pop("resume_from_checkpoint", None), settings.pop("fault", None)
files = {split: f"chat-{split}.jsonl" for split in ("train", "eval")}
splits = datasets.load_dataset("json", data_files=files)
tokenizer = transformers.AutoTokenizer.from_pretrained("model")
if fault:
    tokenizer.add_tokens([fault["word"]])
    answers = {int(row): answer for row, answer in fault["answers"].items()}

    def planted(row, number):
        asked, answered = row["messages"]
        return {"messages": [asked, answered | {"content": answers.get(number, answered["content"])}]}

    splits["train"] = splits["train"].map(planted, with_indices=True)
trainer = trl.SFTTrainer(
    model=transformers.AutoModelForCausalLM.from_pretrained("model"),
    processing_class=tokenizer,
    args=trl.SFTConfig(**settings),
    train_dataset=splits["train"],
    eval_dataset=splits["eval"],
)
assert "_UnslothSFTTrainer" in [base.__name__ for base in type(trainer).__mro__]
trainer.train(resume_from_checkpoint=resume)
