"""Defaults and limits that several folders share. Nothing is imported, so that `--help` can show them."""

DEFAULT_BINS = 15  # As in the paper.
MAX_BINS = 10_000  # Bounds the memory of class-wise ECE, which has this many sums for each class.
LOWEST_SCORED_LOG = -69.0  # A label's log-probability counts as no lower than this, as in `metrics.nll`.
SUM_TOLERANCE = 0.02  # How far from 1 probabilities or shares may add up: room for half precision, or whole percents.
FOLDS = 5  # As in scikit-learn.
MAX_SEED = 2**32 - 1  # JAX keeps 32 bits of a seed.
IGNORE_LABEL = -100  # As in PyTorch and Hugging Face.
MASKED_GAP = 1e8  # Frameworks mask a class with -1e9 or the smallest float as often as with -inf.
DEFAULT_COVERAGE = 0.9  # Of a tracker's sets.
DEFAULT_RECALL = 0.9  # Of its flags.
KEPT_DAYS = 180  # By default a tracker keeps a row for this long: chargebacks and claims take months.
KEPT_PERIODS = 48  # And it keeps this many periods, however old: four years of months.
LABELS_TO_CERTIFY = 2000  # A tracker's `accept` rests on the newest so many. With no mistake, they certify 99.8%.
POOLED_PERIODS = 14  # A tracker judges a segment by the labels of two weeks of days; one seldom has enough.
# A class is rare if it has under this part of an even share, and rare classes get up to this part of a sample. Three
# common rows for each rare one give 75% of the precision that any number of them would.
RARE_PART = 0.25
NAMED_FINDINGS = 5  # Of columns or segments, in one sentence. More would bury the worst.
MAX_SEGMENTS = 1000  # Each is resampled for its intervals, and a column with more values is seldom a category.
MAX_FLAGGED_CLASSES = 1024  # Each class has a table of thresholds for `flag`, from its own pass over the rows.
MAX_COLUMNS = 2**20  # Four times the largest vocabularies of language models.
MAX_STORED_BYTES = 2**40  # Streaming needs no memory, so this only stops a header that is absurd.
MAX_LOADED_BYTES = 2**34  # About what a workstation can hold, with room left for the work.
MAX_COUNT = 2**31  # Of periods to keep, and of rows to ask for.
MIN_ROWS_IN_A_MEAN = 5  # Independent units. By default a calibrator or a report shows nothing of fewer.
ABSENT_SHARE = 1e-9  # Stands for a share of 0, whose logarithm would be infinite.
