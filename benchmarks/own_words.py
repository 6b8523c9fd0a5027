"""What Sentinel says of a cause, apart from the exceptions that it quotes."""

import re

_EXCEPTION = r"\b(?:[A-Z][a-z]+(?:[A-Z]\w*)|\w*Error|Exception): "
_QUOTATION = re.compile(rf"\([^()]*?{_EXCEPTION}.*\)|{_EXCEPTION}.*", re.DOTALL)


def own_words(*fields):
    """A quotation ends at the last closing bracket of its field, or with the field if it is not in brackets."""
    return " | ".join(_QUOTATION.sub("", field) for field in fields if field)
