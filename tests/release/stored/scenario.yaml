version: 1
transport: [mrc, spray_nscc]
level: flow
seed: 3
seeds: 2
hosts: 8
hosts_per_leaf: 2
spines: 3
planes: 2
link_gbps: 200Gbps
link_latency_us: 2
switch_latency_us: 500ns
flows:
  - {src: 0, dst: 7, bytes: 4 MiB, start_seconds: 10us}
  - {src: 1, dst: 6}
flow_bytes: 2MB
faults: [link-down leaf=0 spine=1 plane=0 at=20us for=1ms]
evs_per_flow: 64
payload_bytes: 2048
header_bytes: 80
queue_bytes: 200kB
ecn_min_bytes: 40kB
ecn_max_bytes: 160kB
ecn_on_last_hop: true
pfc_pause_bytes: 60kB
pfc_resume_bytes: 50kB
reconvergence_seconds: 2
roce_timeout_seconds: 1
