"""The paper's SVM baselines, which see a bag as the mean of its instances."""

import numpy as np
from sklearn.svm import SVC

from ciffnet.baselines.bags import BagClassifier, BagList, Bags, ClassWeight
from ciffnet.baselines.hinge import linear_svm


class BagSVM(BagClassifier):
    """An SVM on each bag's mean. An instance's score is that of a bag with it alone.

    Args:
        C: The price of errors.
        kernel: "linear" or "rbf".
        gamma: The RBF kernel's, as in scikit-learn's `SVC`.
        class_weight: None, "balanced" or a dict: a factor on each bag's error.
    """

    def __init__(
        self,
        C: float = 1.0,
        *,
        kernel: str = "linear",
        gamma: float | str = "scale",
        class_weight: ClassWeight = None,
    ) -> None:
        self.C = C
        self.kernel = kernel
        self.gamma = gamma
        self.class_weight = class_weight

    def decision_function(self, bags: BagList) -> np.ndarray:
        means = self._checked(bags).means()
        return self._score(means)

    def _fit(self, bags: Bags, positive: np.ndarray, cost: np.ndarray) -> None:
        if self.kernel == "linear":
            self.coef_, self.intercept_ = linear_svm(bags.means(), np.where(positive, 1, -1), cost)
        elif self.kernel == "rbf":
            self.svc_ = SVC(C=1, gamma=self.gamma).fit(bags.means(), positive, sample_weight=cost)
        else:
            raise ValueError(f"kernel must be 'linear' or 'rbf', not {self.kernel!r}.")

    def _score(self, x: np.ndarray) -> np.ndarray:
        return x @ self.coef_ + self.intercept_ if self.kernel == "linear" else self.svc_.decision_function(x)
