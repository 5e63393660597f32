"""Describes the NetworkX backend, which is in ``ccl_session._networkx``.

``import networkx`` imports this module, so it is outside the package and imports nothing.
"""

_FUNCTIONS = """
adamic_adar_index all_pairs_bellman_ford_path all_pairs_bellman_ford_path_length all_pairs_dijkstra
all_pairs_dijkstra_path all_pairs_dijkstra_path_length all_pairs_shortest_path
all_pairs_shortest_path_length ancestors average_clustering average_shortest_path_length
bellman_ford_path bellman_ford_path_length betweenness_centrality bfs_edges bfs_layers
bfs_predecessors bfs_successors bfs_tree bidirectional_dijkstra bidirectional_shortest_path
closeness_centrality clustering connected_components core_number degree_centrality descendants
descendants_at_distance dijkstra_path dijkstra_path_length edge_betweenness_centrality ego_graph
eigenvector_centrality eigenvector_centrality_numpy generic_bfs_edges global_efficiency
harmonic_centrality has_cycle has_path hits in_degree_centrality is_arborescence is_branching
is_connected is_directed_acyclic_graph is_forest is_strongly_connected is_tree is_weakly_connected
isolates jaccard_coefficient k_core k_corona k_crust k_shell k_truss katz_centrality
katz_centrality_numpy kosaraju_strongly_connected_components leiden_communities louvain_communities
modularity multi_source_dijkstra multi_source_dijkstra_path multi_source_dijkstra_path_length
node_connected_component number_connected_components number_of_isolates
number_strongly_connected_components number_weakly_connected_components out_degree_centrality
pagerank preferential_attachment shortest_path shortest_path_length single_source_bellman_ford
single_source_bellman_ford_path single_source_bellman_ford_path_length single_source_dijkstra
single_source_dijkstra_path single_source_dijkstra_path_length single_source_shortest_path
single_source_shortest_path_length single_target_shortest_path single_target_shortest_path_length
strongly_connected_components transitivity triangles weakly_connected_components wiener_index
"""


def get_info() -> dict[str, object]:
    return {
        "backend_name": "ccl_session",
        "project": "ccl-session",
        "package": "ccl_session",
        "short_summary": "Distributed over a Dask cluster's CPUs or GPUs.",
        "default_config": {"comms": None},
        "functions": {name: {} for name in _FUNCTIONS.split()},
    }
