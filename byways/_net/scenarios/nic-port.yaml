# The same flow, once the receiver has lost one of its eight ports.
radix: 16
planes: 8
flows: [{src: 0, dst: 127}]
flow_bytes: 1GB
faults: [nic-down host=127 plane=3 at=100us]
