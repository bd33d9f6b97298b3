"""The top few log-probabilities that a language model's API gives, as a logit for each option."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from adats_jax.errors import InputError, warn
from adats_jax.inputs.arrays import Values
from adats_jax.inputs.meaning.classes import check_class_names
from adats_jax.inputs.named_values import Pairs, named_values
from adats_jax.names import folded, listing

_AROUND_A_TOKEN = " \t\r\nĠ▁"  # The last two are how tokenisers write a leading space.
_PUNCTUATION = "()[].:*\"'"
_PLACEHOLDER = -9999.0  # What OpenAI's API and vLLM give in place of a very small log-probability.
_VERY_UNLIKELY = math.log(1e-12)  # The placeholder is read as this. With -inf, that option could never be the label.
_SUM_TOLERANCE = 0.05  # Room for log-probabilities in half precision.
_LEAST_ANSWER = 0.01  # With less of the mass, the model has refused, or begun a sentence.
_ROWS_AN_OPTION = 20  # Fewer rows may miss an option by chance.
_ROUNDING = 1e-6  # A smaller leftover is lost in the rounding of the listed ones.


class NamedColumns(np.ndarray):
    """An array whose `columns` name its classes, as a DataFrame's do. Copies and choices of rows keep the names."""

    columns: tuple[str, ...]

    def _naming(self, array: Any) -> Any:
        return with_columns(array, self.columns) if hasattr(self, "columns") else array

    def __getitem__(self, index: Any) -> Any:
        chosen = super().__getitem__(index)
        rest = index[1:] if isinstance(index, tuple) else ()
        are_rows = all(one is Ellipsis or (isinstance(one, slice) and one == slice(None)) for one in rest)
        return (
            self._naming(chosen) if are_rows and self.ndim == 2 and np.shape(chosen)[-1:] == self.shape[1:] else chosen
        )

    def copy(self, order: Any = "C") -> Any:
        return self._naming(super().copy(order))

    def __deepcopy__(self, _: Any = None) -> Any:
        return self.copy()

    __copy__ = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = np.asarray(self)
        return (with_columns, (plain, self.columns)) if hasattr(self, "columns") else plain.__reduce_ex__(protocol)


def with_columns(array: np.ndarray, columns: tuple[str, ...]) -> NamedColumns:
    """Pickles name this function."""
    named = array.view(NamedColumns)
    named.columns = columns
    return named


class _Spellings:
    """Finds a token's option by ever looser spellings. One that two options would share is not used."""

    def __init__(self, options: Sequence[str]) -> None:
        self._indices: list[dict[str, int]] = []
        for level in range(4):
            index = {self._spellings(option)[level]: at for at, option in enumerate(options)}
            self._indices.append(index if len(index) == len(options) else {})
        self._found: dict[str, int | None] = {}

    @staticmethod
    def _spellings(token: str) -> tuple[str, ...]:
        bare = token.strip(_AROUND_A_TOKEN)
        unmarked = bare.lstrip(_PUNCTUATION.replace(".", "")).rstrip(_PUNCTUATION)  # .5 is not 5.
        return token, bare, folded(bare), folded(unmarked)

    def option_of(self, token: str) -> int | None:
        if token not in self._found:
            pairs = zip(self._indices, self._spellings(token), strict=True)
            self._found[token] = next((index[spelling] for index, spelling in pairs if spelling in index), None)
        return self._found[token]


def _at_the_answer(row: Any, spellings: _Spellings) -> Pairs:
    """The tokens and log-probabilities at the position where the model answered.

    That is the first position, unless its likeliest token is no option and exactly one later position's is.
    """
    steps = named_values(row)
    if not (steps and steps[0]):
        raise InputError("lists no token; was the model asked for its top log-probabilities?")
    likeliest = (max(step, key=lambda pair: pair[1], default=("", 0))[0] for step in steps)
    answers = [place for place, token in enumerate(likeliest) if spellings.option_of(token) is not None]
    if len(answers) > 1 and answers[0] > 0:
        raise InputError(f"may answer in token {answers[0]} or in token {answers[1]}; give that token's entry alone")
    return steps[answers[0] if answers else 0]


def _refuse_another_letter(listed: Pairs, spellings: _Spellings, options: Sequence[str]) -> None:
    token = max(listed, key=lambda pair: pair[1])[0].strip(_AROUND_A_TOKEN)
    if spellings.option_of(token) is None and token.isalnum() and {len(one) for one in (token, *options)} == {1}:
        raise InputError(f"answers {token}, which no label is; give the options as --class-names, with or without it")


def _row_logits(listed: Pairs, spellings: _Spellings, count: int) -> tuple[np.ndarray, np.ndarray]:
    """One row's logit for each option, and a mask of the options that the row lists."""
    least = min((value for _, value in listed if value > _PLACEHOLDER), default=0)
    total = sum(math.exp(min(value, 1)) for _, value in listed)
    logits = np.full(count, -np.inf)
    if total > 1 + _SUM_TOLERANCE:
        raise InputError("has values whose exponentials add up to over 1; give log-probabilities")
    for token, value in listed:
        if (option := spellings.option_of(token)) is not None:
            logits[option] = np.logaddexp(logits[option], max(value, min(least, _VERY_UNLIKELY)))
    is_missing = np.isinf(logits)
    even_share = math.log(max(1 - total, _ROUNDING) / max(1, is_missing.sum()))
    logits[is_missing] = min(even_share, least)
    return logits, ~is_missing


def option_logits(
    rows: Iterable[Any], options: Sequence[str], first_row: int = 0, are_guessed: bool = False
) -> np.ndarray:
    spellings = _Spellings(options)
    logits = []
    is_listed = np.zeros(len(options), bool)
    unanswered = []
    for number, row in enumerate(rows, first_row):
        try:
            alternatives = _at_the_answer(row, spellings)
            if are_guessed:
                _refuse_another_letter(alternatives, spellings, options)
            own, listed = _row_logits(alternatives, spellings, len(options))
        except InputError as error:
            raise InputError(f"row {number} of the top log-probabilities {error}") from None
        logits.append(own)
        is_listed |= listed
        if np.exp(own[listed]).sum() < _LEAST_ANSWER:
            unanswered.append(number)
    if len(logits) > 1 and not is_listed.any() and not first_row:
        raise InputError(f"no row lists any of the options {listing(options)}; each must be a single token")
    if len(logits) >= _ROWS_AN_OPTION * len(options) and not is_listed.all():
        unlisted = [option for at, option in enumerate(options) if not is_listed[at]]
        warn(f"no row lists {listing(unlisted)}; is each a single token?")
    if unanswered:
        warn(
            f"the options have under {_LEAST_ANSWER:.0%} of the mass in {len(unanswered):,} rows, first in row "
            f"{unanswered[0]}. The model gave no answer there, but only the options' ratios are read"
        )
    return np.array(logits, np.float32).reshape(-1, len(options))


def from_top_logprobs(rows: Iterable[object], options: Values) -> dict[str, np.ndarray]:
    """Turn what a language model's API gives for the answer's token into logits.

    Spellings of one option, such as `"A"`, `" A"`, `"a"` and `"A)"`, add up. The mass that the listed tokens leave is
    spread evenly over the options that are missing, but none gets more than the least likely listed token.

    Args:
        rows: for each row, a dictionary from a token to its log-probability, or the log-probabilities as OpenAI,
            Ollama, Gemini or vLLM give them. Tokens that are no option only use up mass.
        options: the answers, each of which the model writes as one token.

    Returns:
        `logits`, shaped `(rows, options)`: ready for `fit(**rows, labels=labels)` and for prediction. They carry the
        options' names, so labels may be those names.

    Examples:
        >>> rows = from_top_logprobs([{"A": -0.7, " A": -1.6, "The": -2.3}], options=["A", "B", "C"])
        >>> np.exp(rows["logits"]).round(1).tolist() == np.float32([[0.7, 0.1, 0.1]]).tolist()
        True
    """
    names = None if isinstance(options, str) else check_class_names(options)
    if names is None or len(names) < 2:
        raise InputError('options must be a list of two or more answers, such as ["A", "B"]')
    if isinstance(rows, Mapping):
        raise InputError("rows must be a list with a dictionary for each row; put a single row in a list")
    return {"logits": with_columns(option_logits(rows, names), names)}
