"""Gathers the names that a rule's file needs, so that the file can import them from one place."""

# ruff: noqa: F401
from hf_sentinel.contract import Contract, Length, Range, tasks
from hf_sentinel.data.census import Census
from hf_sentinel.data.columns import IGNORED, RowFields
from hf_sentinel.data.ragged import Ragged
from hf_sentinel.messages import Remark, counted, listed
from hf_sentinel.replay.experiments import Experiment, with_columns, without_columns
from hf_sentinel.replay.trial import Change
from hf_sentinel.report.fixes import (
    RESIZE,
    AlsoSave,
    Code,
    DatasetEdit,
    Fix,
    KeepRows,
    MapColumn,
    MapColumns,
    Setting,
    Steps,
    Words,
    cell,
    quoted,
    resume_from,
)
from hf_sentinel.rules.base import Advice, Rule
from hf_sentinel.rules.chunk import Chunk
from hf_sentinel.rules.failed_batch import METRICS, FailedBatch
from hf_sentinel.rules.remedies import (
    CONVERT_IMAGES,
    MEND_OR_DROP,
    keep_by_values,
    raise_the_length,
    use_collator,
    within,
)
from hf_sentinel.rules.row_rule import ANY_VALUE, FINITE, Hit, RowRule, Seen, rows_where, values_where
from hf_sentinel.rules.setup_rule import Setup, SetupRule
from hf_sentinel.rules.split_rule import HELD_OUT, Review, SplitRule
