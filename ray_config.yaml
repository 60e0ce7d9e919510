# Byways reads this file from the current directory; --config names another. Every key is
# optional, and null leaves it at its default. Override one with --set, as in --set fleet.slices=2.
version: 1

# The real processes. Nothing here changes simulated time.
ray:
  # HOST:PORT of a Ray head, or auto. null: $RAY_ADDRESS if it is set (as under `ray job submit`),
  # else a private Ray on loopback. local: always a private Ray.
  address: null
  # One process stands for one TPU host up to this budget, and for several hosts of a slice past
  # it. Each slice gets at least one.
  max_host_processes: 8
  start_timeout_wall_seconds: 180
  # A host that stays silent and idle for this long is replaced. Any other actor's silence ends
  # the run.
  heartbeat_timeout_wall_seconds: 10

# The emulated TPUs. null: one v5e-8 slice, or under `byways demo` the demo's own fleet.
fleet:
  tpu: null      # v5e-16, v5litepod-16, tpuv6e:4x4, v5p-128, tpu7x-4x4x4, ...
  slices: null
  usd_per_chip_hour: null   # null: the on-demand price in docs/hardware.md

# Rates are one way, in Gbit/s. null: the chip's own figure, from docs/hardware.md.
network:
  ici_link_gbps: null
  ici_hop_latency_us: 1     # published rule of thumb
  dcn_gbps_per_chip: null
  dcn_latency_us: 50        # assumed; also the distance from the script to a host
  client_gbps: 100          # assumed; carries the script's uploads and reads
  storage_gbps: 200         # assumed; for the whole job's checkpoints
  twisted_ici: false        # for slices shaped AxAx2A or Ax2Ax2A
  # The fabric between slices; see docs/network.md. Its shape is assumed.
  transport: mrc            # or spray_nscc, spray_oblivious_nscc, ecmp_nscc, ecmp_roce_pfc
  level: flow               # or packet, which is far slower
  planes: null              # null: 8, or 1 for a transport with a single path
  hosts_per_leaf: 32
  spines: 32
  reconvergence_seconds: 3  # assumed; MRC needs none
  roce_timeout_seconds: 4.294967296  # published: NCCL's default

controller:
  mode: single              # or multi, the baseline in docs/failures.md
  # Switches for experiments; see docs/workloads.md.
  parallel_dispatch: true
  gang_scheduling: true
  # What each call, copy, reshard or upload costs the script.
  dispatch_us: 50           # assumed
  # What each computation costs its slice's scheduler, which works while the devices compute.
  schedule_us: 1245         # fitted to the Pathways paper
  schedule_us_per_host: 66  # fitted to the Pathways paper
  # What each array that is read costs, beyond latency and bytes. One report of Cloud Pathways
  # implies 18000; see docs/accuracy.md.
  read_back_us: 0           # assumed
  # The most instructions in a batch to a host. null: all that are queued. Only wall time depends on it.
  max_batch_nodes: null

# What follows a fault; see docs/failures.md. All are assumed.
recovery:
  spare_slices: 0
  spare_cubes: 0
  provision_seconds: 60      # until a spare slice is ready
  recompile_seconds: 30      # of its programs, meanwhile
  cube_swap_seconds: 10      # until the optical switches have joined a spare cube
  stall_timeout_seconds: 60  # after which a stalled host's slice is given up
  restart_seconds: 300       # of a multi-controller job, once it has all its slices
  max_restarts: 1000

# Under `byways serve`; see docs/service.md.
tenants:
  slices: null               # for a script that asks for nothing. null: all of them
  exclusive: false           # true: such a script queues for slices of its own
  max_upload_bytes: 4 GiB    # of one shard

# Compiled programs and their predicted times, kept between runs.
cache:
  dir: null                  # null: $XDG_CACHE_HOME/byways, else ~/.cache/byways
  max_bytes: 2 GiB           # 0: no cache

# Such as 'slice-down slice=1 at=5s for=90s'. --fault replaces the list.
faults: []

# Seeds the faults and the network's hashes, and reaches the script as $BYWAYS_SEED.
seed: 0
