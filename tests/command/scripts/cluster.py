"""A Ray cluster of two nodes on loopback. Each line of input adds or removes a third."""

import sys

from ray.cluster_utils import Cluster

dashboard, agent = map(int, sys.argv[1:])
head = {
    "include_dashboard": True,
    "dashboard_port": dashboard,
    "dashboard_agent_listen_port": agent,
}
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, **head})
cluster.add_node(num_cpus=1, wait=False)
print(cluster.address, flush=True)
third = None
for _ in sys.stdin:
    if third is None:
        third = cluster.add_node(num_cpus=1, wait=False)
    else:
        third = cluster.remove_node(third, allow_graceful=False)
    print("done", flush=True)
cluster.shutdown()
