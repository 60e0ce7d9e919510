# Every uplink of the sender's leaf drops 1% of its packets.
transport: [mrc, ecmp_roce_pfc]
radix: 16
flows: [{src: 0, dst: 127}]
flow_bytes: 64MB
faults: [link-lossy leaf=0 loss=1%]
