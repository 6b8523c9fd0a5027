"""TRL's SFTTrainer with LoRA. Tokens were added to the tokenizer, and the model was not resized."""

from common import QUIET, passages, small
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from hf_sentinel import Sentinel, preflight

NAME = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.add_tokens(["<think>"])
dataset = passages(32).map(lambda row, index: {"text": "<think>" * (index == 7) + row["text"]}, with_indices=True)


def trainer_for(model):
    return SFTTrainer(
        model,
        SFTConfig("out/sft", num_train_epochs=1, bf16=False, **QUIET),
        train_dataset=dataset,
        processing_class=tokenizer,
        peft_config=LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
        callbacks=[Sentinel()],
    )


print(preflight(trainer_for(small(AutoModelForCausalLM, NAME))))

model = small(AutoModelForCausalLM, NAME)
model.resize_token_embeddings(len(tokenizer))
trainer_for(model).train()
