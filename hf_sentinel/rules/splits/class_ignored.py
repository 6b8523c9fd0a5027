"""A class is never trained, because the loss ignores it.

Either `ignore_index` is a real class, or that class was masked like padding. It may be intended for a class that means
"unlabeled".

Fix: ignore only -100, or 255 in segmentation masks, and give that value to no real class.
"""

from hf_sentinel.rules.kit import IGNORED, Census, Contract, Fix, Review, Setting, SplitRule, Words, tasks


class ClassIgnored(SplitRule):
    """Among tags, most tokens must be affected, since special tokens and later word pieces are rightly ignored."""

    hinders_learning = True

    def review(self, census: Census, train: Census | None, contract: Contract) -> Review | None:
        return hidden_class(census, contract)


def ignore_values(contract: Contract) -> tuple[int, ...]:
    valid = contract.ranges.get("labels")
    return valid.allowed if valid and valid.allowed else (IGNORED,)


def hidden_class(census: Census, contract: Contract) -> Review | None:
    valid, counts, masks = contract.ranges.get("labels"), census.classes, contract.task == "semantic-segmentation"
    if contract.task not in tasks.PREDICT_CLASSES or not (counts and valid and valid.high):
        return None
    total, tags = sum(counts.values()), contract.task == "token-classification"
    if (value := contract.ignored_class) is not None and (share := counts.get(value, 0) / total) > 0.5 * tags:
        problem = f'the loss ignores the label {value}, which is a class and {share:.0%} of those in "{census.split}"'
        fix: Fix = Words("give your loss ignore_index=-100")
        if masks and not contract.own_code:
            fix = Setting("semantic_loss_ignore_index", 255 if valid.high <= 255 else IGNORED, "model.config")
        return Review(f"{problem}, so the model will never predict it", fix)
    absent = [label for label in range(valid.high) if label not in counts and label not in contract.void_classes]
    value = max(ignore_values(contract), key=lambda ignored: counts.get(ignored, 0))
    share = counts.get(value, 0) / total
    if len(absent) != 1 or counts.get(value, 0) < 2 or share <= (0.5 if tags else 1 / (3 * valid.high)):
        return None
    if (tags and absent[0] not in (0, contract.tokens.pad)) or (masks and absent[0] not in (0, valid.high - 1)):
        return None  # A rare class may be missing by chance. Masking and reducing hit only these.
    problem = (
        f'class {absent[0]} never occurs in "{census.split}", while {share:.0%} of the labels are {value} and ignored'
    )
    cause = "pass do_reduce_labels=False to the image processor, and " if masks else ""
    return Review(problem, Words(f"{cause}write {value} only where there is no label, never for a real class"))
