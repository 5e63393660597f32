"""scikit-learn estimators that fit on a session's ranks, and share its communicators."""

from ccl_session.ml._dbscan import DBSCAN
from ccl_session.ml._elastic_net import ElasticNet, Lasso
from ccl_session.ml._kmeans.estimator import KMeans
from ccl_session.ml._knn import KNeighborsClassifier, KNeighborsRegressor
from ccl_session.ml._logistic import LogisticRegression
from ccl_session.ml._matmul import matmul
from ccl_session.ml._neighbors import NearestNeighbors
from ccl_session.ml._nmf.estimator import NMF
from ccl_session.ml._pca import PCA
from ccl_session.ml._regression import LinearRegression, Ridge
from ccl_session.ml._scaler import StandardScaler
from ccl_session.ml._search import GridSearchCV
from ccl_session.ml._truncated_svd import TruncatedSVD

__all__ = [
    "DBSCAN",
    "NMF",
    "PCA",
    "ElasticNet",
    "GridSearchCV",
    "KMeans",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "Lasso",
    "LinearRegression",
    "LogisticRegression",
    "NearestNeighbors",
    "Ridge",
    "StandardScaler",
    "TruncatedSVD",
    "matmul",
]

# A pickle records its class's module. This one is public, so the private ones are free to move.
for _name in __all__:
    globals()[_name].__module__ = __name__
