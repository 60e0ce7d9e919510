"""Programs: their graph, their timeline, their prices and reference models. No Ray."""
