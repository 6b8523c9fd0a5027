"""Real architectures and a real tokenizer, small enough to train in milliseconds."""

import random

import numpy as np
import torch
import transformers as hf
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

VOCAB, POSITIONS, CLASSES = 100, 32, 3
PAD, BOS, EOS, UNK = range(4)
SPECIAL = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
SEQ2SEQ = {
    "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16,
}  # fmt: skip


def tokenizer(**special):
    words = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{i}" for i in range(4, VOCAB))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} | special
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **names
    )


def build(model_class, config):
    hf.set_seed(0)
    return model_class(config)


def gpt2(model_class=hf.GPT2LMHeadModel, **changes):
    sizes = {"vocab_size": VOCAB, "n_positions": POSITIONS, "n_embd": 16, "n_layer": 1, "n_head": 2}
    return build(model_class, hf.GPT2Config(**sizes | SPECIAL | changes))


def llama(model_class=hf.LlamaForCausalLM, **changes):
    sizes = {"vocab_size": VOCAB, "max_position_embeddings": POSITIONS, "num_key_value_heads": 2}
    return build(model_class, model_class.config_class(**sizes | ENCODER | SPECIAL | changes))


def bert(model_class=hf.BertForSequenceClassification, **changes):
    sizes = {"vocab_size": VOCAB, "max_position_embeddings": POSITIONS, "num_labels": CLASSES, "pad_token_id": PAD}
    return build(model_class, model_class.config_class(**sizes | ENCODER | changes))


def t5(model_class=hf.T5ForConditionalGeneration):
    sizes = {"vocab_size": VOCAB, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    return build(model_class, hf.T5Config(**sizes, decoder_start_token_id=PAD, pad_token_id=PAD, eos_token_id=EOS))


def bart(model_class=hf.BartForConditionalGeneration):
    sizes = {"vocab_size": VOCAB, "max_position_embeddings": POSITIONS, "decoder_start_token_id": EOS}
    return build(model_class, model_class.config_class(**sizes | SEQ2SEQ | SPECIAL))


def whisper():
    sizes = {"vocab_size": VOCAB, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": POSITIONS}
    tokens = {"decoder_start_token_id": BOS, "begin_suppress_tokens": None}
    return build(hf.WhisperForConditionalGeneration, hf.WhisperConfig(**sizes | SEQ2SEQ | SPECIAL | tokens))


def wav2vec2(**changes):
    convolutions = {"conv_dim": (8, 8), "conv_kernel": (10, 4), "conv_stride": (5, 4), "num_conv_pos_embeddings": 4}
    sizes = {"vocab_size": VOCAB, "num_conv_pos_embedding_groups": 2, "layerdrop": 0.0}
    return build(hf.Wav2Vec2ForCTC, hf.Wav2Vec2Config(**sizes | convolutions | ENCODER | SPECIAL | changes))


def ids(rng, longest=12):
    return [rng.randrange(4, VOCAB - 2) for _ in range(rng.randrange(4, longest))] + [EOS]


def causal_rows(count=48, seed=0):
    rng = random.Random(seed)
    tokens = [ids(rng) for _ in range(count)]
    return [{"input_ids": row, "attention_mask": [1] * len(row), "labels": list(row)} for row in tokens]


def class_rows(count=48, seed=0):
    return [row | {"labels": index % CLASSES} for index, row in enumerate(causal_rows(count, seed))]


def seq2seq_rows(count=48, seed=0):
    rng = random.Random(seed + 1)
    return [row | {"labels": ids(rng)} for row in causal_rows(count, seed)]


def speech_rows(count=48, seed=0):
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    return [{"input_features": noise.normal(size=(8, 20)).tolist(), "labels": ids(rng)} for _ in range(count)]


def ctc_rows(count=48, seed=0):
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    return [{"input_values": noise.normal(size=600).tolist(), "labels": ids(rng)} for _ in range(count)]


def pad_labels(rows):
    """The usual collator for speech: stacked features, and labels padded with -100."""
    width = max(len(row["labels"]) for row in rows)
    batch = {name: torch.tensor([row[name] for row in rows]) for name in rows[0] if name.startswith("input_")}
    return batch | {"labels": torch.tensor([row["labels"] + [-100] * (width - len(row["labels"])) for row in rows])}


def overlong(row):
    return {
        name: (value * POSITIONS)[: POSITIONS + 1] if isinstance(value, list) else value for name, value in row.items()
    }


ARGUMENTS = {
    "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4, "num_train_epochs": 1, "learning_rate": 1e-3,
    "logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": True,
    "dataloader_pin_memory": False,
}  # fmt: skip


def trainer(folder, model, rows, *callbacks, collator=None, trainer_class=hf.Trainer, extra=None, **arguments):
    """`rows` as a list become a `datasets.Dataset`; `extra` are further arguments of the Trainer itself."""
    if collator is None:
        per_token = not isinstance(rows, list) or isinstance(rows[0].get("labels"), list)
        collator = (hf.DataCollatorForSeq2Seq if per_token else hf.DataCollatorWithPadding)(tokenizer())
    made = trainer_class(
        model=model,
        args=hf.TrainingArguments(str(folder), **ARGUMENTS | arguments),
        train_dataset=Dataset.from_list(rows) if isinstance(rows, list) else rows,
        data_collator=collator,
        callbacks=list(callbacks),
        **extra or {},
    )
    made.remove_callback(hf.PrinterCallback)
    return made


def outcome(trained):
    """Everything that must be equal between a plain run and a watched one."""
    weights = b"".join(
        tensor.detach().float().cpu().numpy().tobytes() for tensor in trained.model.state_dict().values()
    )
    losses = [entry[key] for entry in trained.state.log_history for key in ("loss", "eval_loss") if key in entry]
    return (
        weights,
        repr(losses),
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        torch.get_rng_state().numpy().tobytes(),
    )


class InOrder(hf.Trainer):
    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)
