# A link between a leaf and a spine fails under a running flow.
radix: 16
planes: 8
flows: [{src: 0, dst: 127}]
flow_bytes: 200MB
faults: [link-down plane=0 leaf=0 spine=1 at=500us]
