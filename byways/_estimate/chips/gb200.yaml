# One GPU of an NVIDIA GB200 NVL72 rack. UNVALIDATED: no measurement backs its estimates, and the
# price model is built around TPUs. Copy this file to define a chip of your own.
version: 1
name: gb200

# Published, second-hand: the rack's figures at aiwiki.ai/wiki/nvidia_gb200_nvl72, divided by 72.
fp8_tflops: 5000           # dense: half of the figure with sparsity
int8_tflops: 5000
bf16_tflops: 2500
hbm_gib: 173
hbm_gb_per_second: 8000
domain_chips: 72           # one switch joins these chips, which count as a slice
switch_gb_per_second: 900  # one way

# Assumed.
vector_tflops: 40
matmul_tile: 128
matmul_efficiency: 0.7
on_chip_mib: 126
pcie_gb_per_second: 225    # to the host's memory, one way
dcn_gbps: 400
usd_per_hour: 10.5
