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
  # A process that stays silent for this long ends the run with an error.
  heartbeat_timeout_wall_seconds: 30

# The emulated TPUs. null: one v5e-8 slice, or under `byways demo` the demo's own fleet.
fleet:
  tpu: null      # v5e-16, v5litepod-16, tpuv6e:4x4, v5p-128, tpu7x-4x4x4, ...
  slices: null

# Rates are one way, in Gbit/s. null: the chip's own figure, from docs/hardware.md.
network:
  ici_link_gbps: null
  ici_hop_latency_us: 1     # published rule of thumb
  dcn_gbps_per_chip: null
  dcn_latency_us: 50        # assumed; also the distance from the client to a host
  client_gbps: 100          # assumed; carries uploads and read-backs

controller:
  # What each execute, copy, reshard or upload costs the client.
  dispatch_us: 50           # assumed
  # What each computation costs its slice's scheduler, which works while the devices compute.
  schedule_us: 1245         # fitted to the Pathways paper
  schedule_us_per_host: 66  # fitted to the Pathways paper
  # The most nodes in one program graph. null: all that are queued. Only wall time depends on it.
  max_batch_nodes: null

# This version simulates no faults, so the list must be empty.
faults: []

# Reaches the script as $BYWAYS_SEED. The demos seed themselves from it.
seed: 0
