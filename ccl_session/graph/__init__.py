"""Graph algorithms on a session's 2D grid, with NumPy or CuPy. Only ``__all__`` is public."""

from ccl_session.graph._algorithms.betweenness import (
    betweenness_centrality,
    edge_betweenness_centrality,
)
from ccl_session.graph._algorithms.bfs import bfs
from ccl_session.graph._algorithms.closeness import closeness_centrality, harmonic_centrality
from ccl_session.graph._algorithms.clustering import clustering
from ccl_session.graph._algorithms.components import connected_components
from ccl_session.graph._algorithms.cores import core_number, k_core
from ccl_session.graph._algorithms.degrees import degrees
from ccl_session.graph._algorithms.ecg import ecg
from ccl_session.graph._algorithms.eigenvector import eigenvector_centrality
from ccl_session.graph._algorithms.hits import hits
from ccl_session.graph._algorithms.iteration import ConvergenceError
from ccl_session.graph._algorithms.katz import katz_centrality
from ccl_session.graph._algorithms.label_propagation import label_propagation
from ccl_session.graph._algorithms.leiden import leiden
from ccl_session.graph._algorithms.louvain import louvain
from ccl_session.graph._algorithms.modularity import modularity
from ccl_session.graph._algorithms.pagerank import pagerank
from ccl_session.graph._algorithms.paths import path_to
from ccl_session.graph._algorithms.sampling.neighbors import uniform_neighbor_sample
from ccl_session.graph._algorithms.sampling.walks import (
    biased_random_walks,
    node2vec_random_walks,
    uniform_random_walks,
)
from ccl_session.graph._algorithms.similarity import (
    adamic_adar,
    all_pairs_adamic_adar,
    all_pairs_cosine,
    all_pairs_jaccard,
    all_pairs_overlap,
    all_pairs_sorensen,
    cosine,
    jaccard,
    overlap,
    sorensen,
)
from ccl_session.graph._algorithms.sssp import sssp
from ccl_session.graph._algorithms.strong_components import strongly_connected_components
from ccl_session.graph._algorithms.triangles import triangle_count
from ccl_session.graph._algorithms.truss import k_truss
from ccl_session.graph._graph import Graph
from ccl_session.graph._reading import read_edges
from ccl_session.graph._rmat import rmat_edges

__all__ = [
    "ConvergenceError",
    "Graph",
    "adamic_adar",
    "all_pairs_adamic_adar",
    "all_pairs_cosine",
    "all_pairs_jaccard",
    "all_pairs_overlap",
    "all_pairs_sorensen",
    "betweenness_centrality",
    "bfs",
    "biased_random_walks",
    "closeness_centrality",
    "clustering",
    "connected_components",
    "core_number",
    "cosine",
    "degrees",
    "ecg",
    "edge_betweenness_centrality",
    "eigenvector_centrality",
    "harmonic_centrality",
    "hits",
    "jaccard",
    "k_core",
    "k_truss",
    "katz_centrality",
    "label_propagation",
    "leiden",
    "louvain",
    "modularity",
    "node2vec_random_walks",
    "overlap",
    "pagerank",
    "path_to",
    "read_edges",
    "rmat_edges",
    "sorensen",
    "sssp",
    "strongly_connected_components",
    "triangle_count",
    "uniform_neighbor_sample",
    "uniform_random_walks",
]
