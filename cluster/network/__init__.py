"""The links between devices, and how flows share them."""
