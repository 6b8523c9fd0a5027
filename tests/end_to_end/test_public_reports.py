"""Each report of benchmarks/public_reports is answered in full, or has exactly the misses that are listed here."""

import re

import pytest

from benchmarks.own_words import own_words
from benchmarks.public_reports import CASES
from benchmarks.public_reports.scoring import Outcome, score, try_fix
from benchmarks.public_reports.staging import ROWS

BEFORE_STEP_ONE = [
    "bart_uneven_eos_counts",
    "chat_roles_out_of_turn",
    "last_batch_of_one",
    "multi_label_as_id_lists",
    "padded_but_not_truncated",
    "qa_eval_without_positions",
    "qwen2_vl_cut_placeholders",
    "rank_without_image",
    "rows_keep_batch_dimension",
    "stream_batches_differ_between_ranks",
    "text_column_reaches_collator",
    "transform_loses_its_column",
    "whisper_lora_text_task",
    "yolos_class_beyond_head",
]
CAUSE_MISSED = {
    "adapter_loaded_for_inference": "the cause is right, but only the fix names `is_trainable`",
    "added_token_without_embedding": "the cause is right, but only the fix names `resize_token_embeddings`",
    "best_metric_lacks_dataset_name": "the cause is right, but only the fix gives the setting its new value",
    "chat_roles_out_of_turn": "only the template's exception says what is wrong with the row",
    "collator_leaves_labels_unpadded": "it says that sizes differ, and only the fix names the collator that pads them",
    "decoder_classifier_without_pad_id": "the cause is right, but only the fix names `config.pad_token_id`",
    "end_token_doubles_as_padding": "only the fix says that the end token is also the pad token",
    "last_batch_of_one": "the cause is right, but only the fix names `dataloader_drop_last`",
    "ner_tags_per_word": "the cause is right, but only the fix names `word_ids`",
    "nothing_masked_in_a_short_batch": "only the fix names the batch size and `mlm_probability`",
    "second_adapter_first_optimizer": "it blames the optimizer, and only the fix speaks of an adapter",
    "smoothing_forgets_to_shift": "the cause is right, but only the fix names `label_smoothing_factor`",
    "summaries_padded_with_pad_id": "the cause is right, but only the fix names -100",
    "text_column_reaches_collator": "it names the column, and only the fix speaks of removing columns",
    "transform_loses_its_column": "the cause is right, but only the fix names `remove_unused_columns`",
    "weights_in_half_precision": "the cause is right, but only the fix names a precision that works",
    "whisper_lora_text_task": "it blames the task type, and only the exception names `input_ids`",
    "whole_number_regression_targets": "only the fix says that floats are needed",
}
ONLY_IN_THE_EXCEPTION = ["chat_roles_out_of_turn", "whisper_lora_text_task"]
IN_WORDS, TO_BE_PLACED = "the advice is in words", "the line belongs inside the user's own code"
FIX_NOT_RUN = {
    "answer_beyond_max_length": IN_WORDS,
    "chat_roles_out_of_turn": "no fix is given",
    "end_token_doubles_as_padding": IN_WORDS,
    "labels_shifted_twice": IN_WORDS,
    "lora_frozen_untrained_eos": IN_WORDS,
    "metrics_decode_padded_predictions": TO_BE_PLACED,
    "ner_tags_per_word": IN_WORDS,
    "nothing_masked_in_a_short_batch": IN_WORDS,
    "padded_but_not_truncated": IN_WORDS,
    "qa_eval_without_positions": IN_WORDS,
    "qwen2_vl_cut_placeholders": IN_WORDS,
    "reward_never_earned": IN_WORDS,
    "rows_keep_batch_dimension": IN_WORDS,
    "second_adapter_first_optimizer": TO_BE_PLACED,
    "stream_truncated_file": IN_WORDS,
    "transcripts_in_the_wrong_case": IN_WORDS,
    "whisper_lora_text_task": IN_WORDS,
    "whole_number_regression_targets": IN_WORDS,
    "word_box_off_the_page": IN_WORDS,
    "yolos_class_beyond_head": IN_WORDS,
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(one_in=16)
def test_a_report_has_only_its_known_misses(name):
    found = score(CASES[name])
    assert found.misses == ["cause"] * (name in CAUSE_MISSED) + ["fix not run"] * (name in FIX_NOT_RUN), found
    assert name not in BEFORE_STEP_ONE or found.told.steps == 0
    if name in CAUSE_MISSED:  # What is missing from the cause must not vanish from the rest of the answer.
        assert name in ONLY_IN_THE_EXCEPTION or any(
            all(re.search(pattern, f"{one.cause} {one.fix}") for pattern in CASES[name].cause)
            for one in found.told.answers
        )


@pytest.mark.parametrize(
    ("fix", "result"),
    [
        ("# resize the model", "not run"),
        ("resize the model", "not run"),
        ("ids = ids[:5]", "not run"),
        ("model.eval()", "fails"),
        ("model.no_such_method()", "fails"),
        ("dataset = dataset.select(range(5))", "fails"),
        ("model.resize_token_embeddings(101); TrainingArguments(learning_rate=0.0)", "fails"),
        ("dataset = dataset.filter(lambda row: 100 not in row['input_ids'])", "works"),
    ],
)
def test_a_fix_counts_only_if_the_run_then_trains_on_its_sound_rows(fix, result):
    assert try_fix(CASES["added_token_without_embedding"], fix, Outcome([], False, 0, ROWS)) == result


@pytest.mark.parametrize(
    ("said", "own"),
    [
        ("it fails (ValueError: bad (size)) 3): sizes differ", "it fails : sizes differ"),
        ("it is gone (reading it raises KeyError: 'image')", "it is gone "),
        ("it fails (OutOfBounds: index 11)", "it fails "),
        ("saving fails: OSError: no room (28) here", "saving fails: "),
        ("2 rows (6%) are bad: 5 tokens (measured)", "2 rows (6%) are bad: 5 tokens (measured)"),
    ],
)
def test_a_quoted_exception_is_no_part_of_the_cause(said, own):
    assert own_words(said) == own
