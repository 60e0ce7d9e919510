# byways estimate examples/llama70b.yaml
model: llama3.1-70b
tpu: v5e-256
slices: 2
ici: {fsdp: 256}
dcn: {dp: 2}
seq_len: 2048
batch_per_device: 2
remat: full
