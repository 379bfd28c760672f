"""Joint training: the papers' reference network, given all classes as one task."""

from tfcl.methods.classifier import Classifier
from tfcl.methods.reference.options import JointOptions


class JointTraining(Classifier[JointOptions]):
    """Minimizes cross-entropy on all the data at once. A second task is rejected."""

    by_call = False
