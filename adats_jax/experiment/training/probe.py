"""A last layer to start fine-tuning from: a logistic regression on the frozen features (Kumar et al., 2022).

A random one takes hundreds of steps to learn, and meanwhile its gradients spoil the features. A small set has no
such steps to spare.
"""

import numpy as np
from sklearn.linear_model import LogisticRegression

from adats_jax.experiment.backbones.backbone import Backbone
from adats_jax.experiment.backbones.flax_modules import Variables
from adats_jax.experiment.datasets.images import ImageSet
from adats_jax.experiment.datasets.splits import limit_rows
from adats_jax.experiment.training import cluster, extraction

_MOST_ROWS = 5000  # The regression uses at most these. A larger set gives training enough steps to learn the rest.
_PENALTY = 10  # On half the squared weights, beside the sum of the rows' losses.


def _logistic_regression(features: np.ndarray, labels: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    """The parameters of a last layer, from a logistic regression on the features.

    A row of zeros is added for each class, so that a class with no image still gets its column.
    """
    centre = features.mean(axis=0)
    spread = features.std(axis=0).mean() + 1e-6
    rows = np.vstack([(features - centre) / spread, np.zeros((classes, len(centre)))])
    weights = np.full(len(rows), 1 / _PENALTY)  # The argument for the penalty differs among scikit-learn's releases.
    fitted = LogisticRegression(max_iter=1000).fit(rows, np.append(labels, range(classes)), weights)
    slopes = fitted.coef_
    intercepts = fitted.intercept_
    if classes == 2:  # scikit-learn gives only the log-odds of the second.
        slopes = np.vstack([-slopes, slopes]) / 2
        intercepts = np.append(-intercepts, intercepts) / 2
    kernel = slopes.T / spread
    return {"fc.kernel": kernel.astype(np.float32), "fc.bias": (intercepts - centre @ kernel).astype(np.float32)}


def with_probed_head(backbone: Backbone, variables: Variables, images: ImageSet, batch_size: int) -> Variables:
    images = limit_rows(images, _MOST_ROWS)
    on_devices = cluster.replicate(variables, cluster.mesh())
    batches = extraction.extract(backbone, on_devices, images, batch_size)
    features = np.concatenate([np.asarray(batch.features) for batch in batches])
    head = cluster.from_leader(_logistic_regression(features, images.labels, backbone.num_classes))
    return variables._replace(parameters=variables.parameters | head)
