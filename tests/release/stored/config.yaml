# Every key of release 0771477, each away from its default where it has another value.
version: 1
ray: {address: local, max_host_processes: 2, start_timeout_wall_seconds: 200, heartbeat_timeout_wall_seconds: 60}
fleet: {tpu: v5litepod-4, slices: 2, usd_per_chip_hour: 1.5}
network:
  ici_link_gbps: 400
  ici_hop_latency_us: 2
  dcn_gbps_per_chip: 50Gbps
  dcn_latency_us: 0.1ms
  client_gbps: 80
  storage_gbps: 100
  twisted_ici: true
  transport: spray_nscc
  level: packet
  planes: 4
  hosts_per_leaf: 16
  spines: 8
  reconvergence_seconds: 2
  roce_timeout_seconds: 1
controller:
  mode: multi
  parallel_dispatch: false
  gang_scheduling: false
  dispatch_us: 40
  schedule_us: 1000
  schedule_us_per_host: 60
  max_batch_nodes: 64
recovery:
  spare_slices: 1
  spare_cubes: 2
  provision_seconds: 2min
  recompile_seconds: 20
  cube_swap_seconds: 5
  stall_timeout_seconds: 30
  restart_seconds: 100
  max_restarts: 10
tenants: {slices: 1, exclusive: true, max_upload_bytes: 1 GiB}
cache: {dir: cache, max_bytes: 500MB}
faults: [slice-down slice=1 at=5s for=90s]
seed: 7
