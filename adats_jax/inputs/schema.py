"""The form of the rows that a calibrator was fitted on. Later rows are matched against it."""

import dataclasses

Categories = tuple[str, ...] | None
PREDICTED = "predicted"  # In place of a class: a lone score is of whichever class its row predicts.
SCORE_ROLES = ("logits", "probabilities")
COLUMN_ROLES = (*SCORE_ROLES, "labels", "features", "predicted")
REMEMBERED_ROLES = (*COLUMN_ROLES, "probability_of", "label_names")
# Roles, such as "probabilities", and their columns or arrays. The last two of them have classes instead.
SourceNames = tuple[tuple[str, str | tuple[str, ...]], ...]


@dataclasses.dataclass(frozen=True)
class Schema:
    """The sizes and names of a calibrator's input.

    `categories` has an entry for each of `feature_names`: its categories, or None for a column of numbers.
    """

    num_classes: int
    feature_width: int | None = None
    class_names: tuple[str, ...] | None = None
    feature_names: tuple[str, ...] | None = None
    categories: tuple[Categories, ...] = ()
    score_names: tuple[str, ...] | None = None  # The columns of a DataFrame of scores, in class order.
    from_probabilities: bool = False
    multilabel: bool = False
    source_names: SourceNames = ()
    class_axis: int | None = None  # The axis of the classes in the input, if it was not the last.
    positive: int | None = None  # The column of the positive class, if there is one.
    positive_is_assumed: bool = False  # The fit chose none, so the second class stands in.
    # The features of which many values were rare in calibration, so that many new ones are no surprise.
    open_features: tuple[str, ...] = ()

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes' names, or else their indices as text."""
        return self.class_names or tuple(map(str, range(self.num_classes)))

    @property
    def positive_column(self) -> int:
        """The class by which a task of two is judged. If neither is positive, either would give the same verdict."""
        return 1 if self.positive is None else self.positive

    @property
    def lacks_positive(self) -> bool:
        """Whether there are two classes, and neither is positive."""
        return self.positive is None and self.num_classes == 2 and not self.multilabel

    @property
    def positive_label(self) -> int | str | None:
        if self.positive is None or self.class_names is None:
            return self.positive
        return self.class_names[self.positive]

    @property
    def logits_shape(self) -> tuple[int, ...]:
        """The shape of one row's logits."""
        return (self.num_classes, 2) if self.multilabel else (self.num_classes,)

    def check(self) -> None:
        """Raise a `ValueError` unless the parts agree, as they may not in a damaged file."""
        width = 1 if self.feature_width is None else self.feature_width
        if not (isinstance(self.num_classes, int) and isinstance(width, int)):
            raise ValueError("its sizes are not whole numbers")
        if self.num_classes < 2 - self.multilabel or width < 1:
            raise ValueError("it has too few classes or features")
        for what, names, count in (
            ("class", self.class_names, self.num_classes),
            ("column", self.score_names, self.num_classes),
            ("feature", self.feature_names, self.feature_width),
        ):
            is_text = isinstance(names, tuple) and all(isinstance(name, str) for name in names)
            if names is not None and not (is_text and len(names) == len(set(names)) == count):
                raise ValueError(f"its {what} names are not {count} different names")
        for role, name in self.source_names:
            if role not in REMEMBERED_ROLES or not all(isinstance(one, str) for one in name):
                raise ValueError("the names of its columns are not text")
        if not isinstance(self.class_axis, int | None):
            raise ValueError("its class axis is not a whole number")
        if self.positive is not None and not (type(self.positive) is int and 0 <= self.positive < self.num_classes):
            raise ValueError("its positive class is not one of its classes")
        if not set(self.open_features) <= set(self.feature_names or ()):
            raise ValueError("its open features are not among its features")
        if len(self.categories) != len(self.feature_names or ()):
            raise ValueError("its categories do not match its features")
