# One flow between two leaves, on an 800 Gb/s NIC split over eight planes.
{radix: 16, planes: 8, flows: [{src: 0, dst: 127}], flow_bytes: 1GB}
