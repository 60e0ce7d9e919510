version: 1
tpu: chip.yaml-8
slices: 2
model: tiny
layers: 2
d_model: 128
heads: 4
kv_heads: 2
head_dim: 32
d_ff: 256
vocab: 512
mlp_gated: false
tied_embeddings: true
parallel_block: true
experts: 4
experts_per_token: 2
capacity_factor: 1.25
task: train
seq_len: 128
batch_per_device: 2
ici: {fsdp: -1, expert: 2, tp: 2}
dcn: {dp: 2}
attention: dense
remat: custom
remat_keep: [q, k, v]
remat_offload: [layer_input]
precision: int8
weight_dtype: bf16
vocab_tiling: 2
scan_layers: false
